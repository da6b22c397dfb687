// The checks of the calls in tilewave/experts.h. Each throws std::invalid_argument.
#pragma once

#include <cstdint>

#include "experts/tables.h"
#include "tilewave/experts.h"

namespace tilewave::experts {

Tables checked_tables(const Routing& routing);

// For a matrix that is stored by rows.
void check_rows(const char* name, const MatrixView& view, std::int64_t rows, std::int64_t columns,
                DType dtype);

void check_matrices(const char* name, const ExpertMatrices& matrices, std::int64_t rows,
                    DType dtype);

void check_array(const char* name, const void* address, int alignment);

// Tickets are ints.
void check_tickets(std::int64_t rows, std::int64_t columns);

void check(const GatedRows& call, const ExpertGate& gate, const Tables& tables);

}  // namespace tilewave::experts
