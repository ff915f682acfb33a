/* What LLVM calls on a CPU without rounding instructions, and glibc has only from 2.25 on. */
#include <math.h>

float roundevenf(float x) { return rintf(x); }
double roundeven(double x) { return rint(x); }
