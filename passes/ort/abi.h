/* The little of ONNX Runtime's C interface that we use. Its tables only ever grow at the end.
 * tests/ort_versions.py compares these places with its own headers. */
#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17 }; /* the first that lends its threads */
enum { FAILED = 1, INVALID_ARGUMENT = 2 };

/* The places of its functions in `OrtApi`. */
enum {
  AT_CreateStatus = 0,
  AT_CreateCustomOpDomain = 26,
  AT_CustomOpDomain_Add = 27,
  AT_AddCustomOpDomain = 28,
  AT_GetTensorMutableData = 51,
  AT_GetDimensionsCount = 61,
  AT_GetDimensions = 62,
  AT_GetTensorTypeAndShape = 65,
  AT_KernelContext_GetInput = 90,
  AT_KernelContext_GetOutput = 91,
  AT_ReleaseTensorTypeAndShapeInfo = 99,
  AT_KernelContext_ParallelFor = 274,
};

typedef struct Status *Status; /* null for success */
typedef void (*Slot)(void);

typedef struct {
  const Slot *(*GetApi)(uint32_t version);
} ApiBase;

typedef struct Operator Operator;
struct Operator {
  uint32_t version;
  Slot CreateKernel;
  const char *(*GetName)(const Operator *);
  const char *(*GetExecutionProviderType)(const Operator *);
  int (*GetInputType)(const Operator *, size_t);
  size_t (*GetInputTypeCount)(const Operator *);
  int (*GetOutputType)(const Operator *, size_t);
  size_t (*GetOutputTypeCount)(const Operator *);
  Slot KernelCompute;
  void (*KernelDestroy)(void *);
  int (*GetInputCharacteristic)(const Operator *, size_t);
  int (*GetOutputCharacteristic)(const Operator *, size_t);
  int (*GetInputMemoryType)(const Operator *, size_t);
  int (*GetVariadicInputMinArity)(const Operator *);
  int (*GetVariadicInputHomogeneity)(const Operator *);
  int (*GetVariadicOutputMinArity)(const Operator *);
  int (*GetVariadicOutputHomogeneity)(const Operator *);
  Status (*CreateKernelV2)(const Operator *, const Slot *api, const void *info, void **kernel);
  Status (*KernelComputeV2)(void *kernel, void *context);
  Slot InferOutputShapeFn, GetStartVersion, GetEndVersion;
};
