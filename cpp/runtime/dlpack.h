// These are the parts of the DLPack 1.3 binary interface that fewbits uses to borrow tensors.
#pragma once

#include <cstdint>

namespace fewbits::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kPinnedCpu = 3 };
enum TypeCode : uint8_t { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kComplex = 5, kBool = 6 };
enum Float8Code : uint8_t { kE4m3fn = 10, kE4m3fnuz, kE5m2, kE5m2fnuz, kE8m0fnu };

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;

  bool operator==(DataType other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
  bool operator!=(DataType other) const { return !(*this == other); }
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  DataType type;
  int64_t* shape;
  int64_t* strides;  // Null means row-major.
  uint64_t byte_offset;
};

// Both functions return 0, or else have set a Python exception.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  ExchangeApi* older_api;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

}  // namespace fewbits::dlpack
