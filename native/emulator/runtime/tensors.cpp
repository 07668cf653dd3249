// The instructions on tensors. They share one translation unit, since each costs the time to read the standard headers.
#include "composite.h"
#include "copies.h"
#include "tensor_reduce.h"
