// Stands in for the CUDA runtime that the DSL's launch code calls. A kernel's handle is its name.
#include <cstring>

using OnLaunch = int (*)(const void* config, const char* kernel, void** arguments);
static OnLaunch on_launch;

extern "C" {

void connect_launches(OnLaunch callback) { on_launch = callback; }

int _cudaLaunchKernelEx(const void* config, const char* kernel, void** arguments) {
  return on_launch(config, kernel, arguments);
}

int cuda_dialect_init_library_once(void** state, int (*open)(void**), int (*load)(void**, int),
                                   void*) {
  if (*state) return 0;
  *state = state;
  return open(state) | load(state, 0);
}

int _cudaLibraryGetKernel(const char** kernel, void*, const char* name) {
  *kernel = strdup(name);
  return 0;
}

int _cudaGetDevice(int* device) { return *device = 0; }
int _cudaDeviceGetAttribute(int* value, int, int) { return *value = 0; }
int _cuKernelGetAttribute(int* value, int, void*, int) { return *value = 0; }
int _cudaLibraryLoadData() { return 0; }
int _cudaFuncSetAttribute() { return 0; }
int _cudaKernelSetAttributeForDevice() { return 0; }
void cuda_dialect_unload_library_once() {}
void CuteDSLRT_TVMFFISetRaisedCudaError() {}
void CuteDSLRT_TVMFFISetRaisedCudaLaunchError() {}
}
