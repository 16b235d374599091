// The dense kernels are one library, since they share their transforms, copies and products.
#include "convolve.h"
#include "weight_grad.h"
