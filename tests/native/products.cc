// Writes int16 products at awkward sizes, with each operand stored both ways, for `test_builds.py`.
#include <cstdio>

#include "grouped.h"

// Small integers, whose squares add up exactly in any order. The lines from 16 to 31 are zeros.
float value(Index line, Index k, int side) {
  return line / 16 == 1 ? 0 : (line * 37 + k * k * (11 + side) + line * k) % 201 - 100;
}

Operand packed(ffi::ThreadPool& pool, Index lines, Index summed, bool by_rows, int side) {
  std::vector<float> x(lines * summed);
  for (Index line = 0; line < lines; line++) {
    for (Index k = 0; k < summed; k++) {
      x[by_rows ? line * summed + k : k * lines + line] = value(line, k, side);
    }
  }
  Matrix<float> matrix = {x.data(), by_rows ? lines : summed, by_rows ? summed : lines};
  return Operand(pool, matrix, by_rows, side ? kRight : kLeft);
}

int main(int, char** arguments) {
  ffi::ThreadPool pool;
  for (char** at = arguments + 1; *at; at += 3) {
    Index rows = std::atoi(at[0]), summed = std::atoi(at[1]), columns = std::atoi(at[2]);
    std::vector<float> out(rows * columns, NAN);
    for (bool by_rows : {false, true}) {
      Operand a = packed(pool, rows, summed, by_rows, 0);
      Operand b = packed(pool, columns, summed, !by_rows, 1);
      multiply(pool, {{a.packed, b.packed}}, {out.data(), columns, rows, columns, by_rows});
    }
    std::fwrite(out.data(), 4, out.size(), stdout);
  }
}
