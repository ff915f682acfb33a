/* Calls a tuned library from C:
 *
 *   tilestep tune examples/conv.mlir -o conv.so
 *   cc examples/run_conv.c -I. conv.so -Wl,-rpath,'$ORIGIN' -o run_conv && ./run_conv
 */
#include <stdio.h>

#include "conv.h"

static float image[16 * 14 * 14], weights[32 * 16 * 3 * 3], bias[32], result[32][7][7];

static void fill(float *values, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof *values; i++) values[i] = 1;
}

int main(void) {
  fill(image, sizeof image);
  fill(weights, sizeof weights);
  fill(bias, sizeof bias);
  int status = conv_run(image, weights, bias, &result[0][0][0]);
  if (status != TILESTEP_OK) {
    fprintf(stderr, status == TILESTEP_UNSUPPORTED_CPU ? "built for another CPU\n" : "no memory\n");
    return 1;
  }
  printf("corner %.1f, centre %.1f\n", result[0][0][0], result[0][3][3]);
  return 0;
}
