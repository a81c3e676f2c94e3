// Multiplies one panel, for an emulator to trace. The arguments are the instruction set, the type, the rows and the columns.
#include <cstdlib>
#include <string>

#include "kernels.h"

using namespace jaxspec;

int main(int, char** arguments) {
  alignas(64) static uint8_t weights[1 << 18], activations[1 << 18];
  alignas(64) static float sums[128 * kPanel];
  int set = 0, type = 0;
  while (supported_kernels(set)->name != std::string(arguments[1])) ++set;
  while (kLayouts[type].name != std::string(arguments[2])) ++type;
  supported_kernels(set)->matmul[type].multiply(weights, std::atoi(arguments[4]), activations, std::atoi(arguments[3]), sums);
}
