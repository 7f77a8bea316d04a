#include "runtime/cpu.h"

#include <atomic>
#include <cctype>
#include <cstdlib>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "runtime/errors.h"

namespace fewbits::runtime {
namespace {

constexpr int kUnchosen = -1;
std::atomic<int> chosen{kUnchosen};

Isa supported_isa_named(std::string name, const char* argument) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  std::string choices;
  for (Isa isa : supported_isas()) {
    if (isa_name(isa) == name) return isa;
    choices += (choices.empty() ? "" : ", ") + isa_name(isa);
  }
  throw ValueError(concat(argument, " is '", name, "', but this CPU runs only: ", choices));
}

}  // namespace

std::string isa_name(Isa isa) {
  switch (isa) {
    case Isa::kAvx2:
      return "avx2";
    case Isa::kAvx512:
      return "avx512";
    case Isa::kNeon:
      return "neon";
    default:
      return "baseline";
  }
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> found{Isa::kBaseline};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(Isa::kAvx2);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(Isa::kAvx512);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(Isa::kNeon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(Isa::kNeon);
#endif
  return found;
}

Isa active_isa() {
  if (chosen == kUnchosen) {
    const char* forced = std::getenv("FEWBITS_CPU_ISA");
    chosen = static_cast<int>(forced && *forced ? supported_isa_named(forced, "FEWBITS_CPU_ISA")
                                                : supported_isas().back());
  }
  return static_cast<Isa>(chosen.load());
}

void force_isa(const std::string& name) {
  chosen = static_cast<int>(supported_isa_named(name, "the instruction set"));
}

}  // namespace fewbits::runtime
