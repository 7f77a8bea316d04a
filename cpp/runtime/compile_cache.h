// A CompileCache maps a key to whatever was compiled for it, in memory. It never evicts.
#pragma once

#include <string>
#include <unordered_map>
#include <utility>

namespace fewbits::runtime {

template <class Value>
class CompileCache {
 public:
  // Returns null for a missing key.
  const Value* at(const std::string& key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : &found->second;
  }

  // Returns false, and keeps the old value, if the key already has one.
  bool insert(const std::string& key, Value value) {
    return entries_.try_emplace(key, std::move(value)).second;
  }

  size_t size() const { return entries_.size(); }

  // The values are destroyed after the map is empty, since their destructors may use it.
  void clear() { std::exchange(entries_, {}); }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::unordered_map<std::string, Value> entries_;
};

}  // namespace fewbits::runtime
