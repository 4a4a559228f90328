// Wine 8 lacks this library of Windows', which the packages that are written in Rust need.

__declspec(dllimport) char SystemFunction036(void *buffer, unsigned size);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void *buffer, __SIZE_TYPE__ size) {
  return SystemFunction036(buffer, size);
}

int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
