// The CUDA driver, which torch opens by name to ask whether a context exists.
extern "C" {

// "No device", so that the real runtime, which stays loaded, never starts.
int cuInit(unsigned) { return 100; }

int cuCtxGetCurrent(void** context) {
  static char the_only_context;
  *context = &the_only_context;
  return 0;
}

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

}  // extern "C"
