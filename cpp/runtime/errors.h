// These exceptions reach Python as its built-in types of the same names.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fewbits {

using ValueError = std::invalid_argument;
using IndexError = std::out_of_range;
using RuntimeError = std::runtime_error;

struct TypeError : std::logic_error {
  using std::logic_error::logic_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// The message is only put together on failure, so this is cheap on a launch path.
template <class Error = ValueError, class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(concat(message...));
}

}  // namespace fewbits
