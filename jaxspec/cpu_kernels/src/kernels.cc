#include "kernels.h"

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace jaxspec {

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, avx512_vnni_kernels,
    neon_kernels, neon_i8mm_kernels;

namespace {

#if defined(JAXSPEC_HAS_I8MM) && defined(__APPLE__)
bool has_i8mm() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present != 0;
}
#elif defined(JAXSPEC_HAS_I8MM)
bool has_i8mm() {
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  return (getauxval(AT_HWCAP2) & kI8mm) != 0;
}
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(JAXSPEC_HAS_I8MM)
  if (has_i8mm()) found.push_back(&neon_i8mm_kernels);
#endif
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni_kernels);
  if (avx512) found.push_back(&avx512_kernels);
#if defined(JAXSPEC_HAS_AVX_VNNI)
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (avx2 && (features & bit_AVXVNNI)) found.push_back(&avx_vnni_kernels);
#endif
  if (avx2) found.push_back(&avx2_kernels);
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_kernels);
#elif defined(__APPLE__)
  found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

const std::vector<const Kernels*> supported = detect();
const Kernels* selected = supported.front();

}  // namespace

#if defined(__x86_64__)
const bool prefetches_far = __builtin_cpu_is("amd");
const bool prefetches_to_second_level = __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");
const bool adds_beside_multiplying = __builtin_cpu_is("amd");
const bool permutes_bytes = __builtin_cpu_supports("avx512vbmi");
#endif

const Kernels& kernels() { return *selected; }
const Kernels* supported_kernels(int index) { return index < static_cast<int>(supported.size()) ? supported[index] : nullptr; }
void select_kernels(const Kernels& chosen) { selected = &chosen; }

}  // namespace jaxspec
