/* Whether this CPU has a feature, by LLVM's name for it. It asks the CPU or the kernel, since a
 * compiler's own test knows only the features and the vendors of its day. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __aarch64__
#include <sys/auxv.h>

bool tilestep_cpu_has(const char *name) {
  if (!strcmp(name, "dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return !strcmp(name, "bf16") && getauxval(AT_HWCAP2) & HWCAP2_BF16;
}

#else
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x06, ZMM = 0xe6 }; /* the registers that the system must save, as bits of XCR0 */

static const struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, registers;
} features[] = {
    {"fma", 1, 0, ECX, bit_FMA, YMM},
    {"avx2", 7, 0, EBX, bit_AVX2, YMM},
    {"bmi2", 7, 0, EBX, bit_BMI2, 0},
    {"avx512f", 7, 0, EBX, bit_AVX512F, ZMM},
    {"avx512dq", 7, 0, EBX, bit_AVX512DQ, ZMM},
    {"avx512cd", 7, 0, EBX, bit_AVX512CD, ZMM},
    {"avx512bw", 7, 0, EBX, bit_AVX512BW, ZMM},
    {"avx512vl", 7, 0, EBX, bit_AVX512VL, ZMM},
    {"avx512vnni", 7, 0, ECX, bit_AVX512VNNI, ZMM},
    {"avxvnni", 7, 1, EAX, bit_AVXVNNI, YMM},
    {"avx512bf16", 7, 1, EAX, bit_AVX512BF16, ZMM},
};

/* It is 0 for a leaf that the CPU lacks, and for such a subleaf of leaf 7. */
static unsigned identity(unsigned leaf, unsigned subleaf, int word) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, words + EAX, words + EBX, words + ECX, words + EDX);
  return words[word];
}

static unsigned saved_registers(void) {
  unsigned low = 0;
  if (identity(1, 0, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

bool tilestep_cpu_has(const char *name) {
  for (unsigned i = 0; i < sizeof features / sizeof *features; i++)
    if (!strcmp(name, features[i].name))
      return identity(features[i].leaf, features[i].subleaf, features[i].word) & features[i].bit &&
             !(features[i].registers & ~saved_registers());
  return false;
}
#endif
