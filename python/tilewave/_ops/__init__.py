"""The functions that call the library's operators."""
