# The component `core`: the library, its headers, and what find_package(tilewave) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tilewave")
configure_file("${CMAKE_CURRENT_LIST_DIR}/tilewave-config.cmake.in" tilewave-config.cmake @ONLY)
write_basic_package_version_file(tilewave-config-version.cmake COMPATIBILITY SameMinorVersion)

set_target_properties(tilewave_core PROPERTIES EXPORT_NAME core)
install(TARGETS tilewave_core EXPORT tilewave-targets
        ARCHIVE COMPONENT core
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" TYPE INCLUDE COMPONENT core)
install(EXPORT tilewave-targets NAMESPACE tilewave:: DESTINATION "${package_dir}" COMPONENT core)
install(FILES "${PROJECT_BINARY_DIR}/tilewave-config.cmake"
              "${PROJECT_BINARY_DIR}/tilewave-config-version.cmake"
        DESTINATION "${package_dir}" COMPONENT core)
