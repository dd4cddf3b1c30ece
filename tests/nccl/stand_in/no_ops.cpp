// Calls that succeed and do nothing. Kernel launches are among them, so nothing is ever computed.
#define NO_OP(name) \
  extern "C" int name() { return 0; }

NO_OP(__cudaGetKernel)
NO_OP(__cudaLaunchKernel)
NO_OP(__cudaPopCallConfiguration)
NO_OP(__cudaPushCallConfiguration)
NO_OP(cudaLaunchKernel)
NO_OP(cudaLaunchKernelExC)
NO_OP(cudaFuncGetAttributes)
NO_OP(cudaFuncSetAttribute)

NO_OP(cudaGetLastError)
NO_OP(cudaPeekAtLastError)
NO_OP(cudaThreadExchangeStreamCaptureMode)

NO_OP(cudaEventDestroy)
NO_OP(cudaFree)
NO_OP(cudaFreeHost)
NO_OP(cudaStreamDestroy)

NO_OP(ncclCommDeregister)
NO_OP(ncclCommDestroy)
NO_OP(ncclCommFinalize)
NO_OP(ncclCommRegister)
