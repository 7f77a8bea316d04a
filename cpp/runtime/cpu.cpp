#include "runtime/cpu.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(FEWBITS_HAS_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "runtime/errors.h"

namespace fewbits::runtime {
namespace {

constexpr int kUnchosen = -1;
std::atomic<int> chosen{kUnchosen};

#if defined(FEWBITS_HAS_AMX)
bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

// Linux gives a process the tile registers only on request.
bool enable_amx() {
  constexpr unsigned kBfloat16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBfloat16TilesAndInt8) == kBfloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
[[maybe_unused]] bool has_avx_vnni() { return false; }
[[maybe_unused]] bool enable_amx() { return false; }
#endif

std::vector<Isa> find_isas() {
  std::vector<Isa> found{Isa::kBaseline};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(Isa::kAvx2);
  if (has_avx_vnni()) found.push_back(Isa::kAvxVnni);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back(Isa::kAvx512Bw);
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.push_back(Isa::kAvx512);
  if (enable_amx()) found.push_back(Isa::kAmx);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(Isa::kNeon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(Isa::kNeon);
#endif
  return found;
}

bool supports(Isa isa) { return std::count(supported_isas().begin(), supported_isas().end(), isa); }

Isa supported_isa_named(std::string name, const char* argument) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (name == isa_name(Isa::kAmxModel) && supports(Isa::kAvx2)) return Isa::kAmxModel;
  std::string choices;
  for (Isa isa : supported_isas()) {
    if (isa_name(isa) == name) return isa;
    choices += (choices.empty() ? "" : ", ") + isa_name(isa);
  }
  throw ValueError(concat(argument, " is '", name, "', but this CPU runs only: ", choices));
}

}  // namespace

std::string isa_name(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avxvnni",   "avx512bw",
                                    "avx512",   "amx",  "amx_model", "neon"};
  return kNames[static_cast<int>(isa)];
}

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> found = find_isas();
  return found;
}

// Without VNNI, the model has a dot product of its own.
Isa without_tiles(Isa isa) {
  const bool is_on_avx512 = isa == Isa::kAmx || (isa == Isa::kAmxModel && supports(Isa::kAvx512));
  return is_on_avx512 ? Isa::kAvx512 : isa;
}

Isa width_of(Isa isa) {
  switch (without_tiles(isa)) {
    case Isa::kAvxVnni:
    case Isa::kAmxModel:
      return Isa::kAvx2;
    case Isa::kAvx512:
      return Isa::kAvx512Bw;
    default:
      return isa;
  }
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
