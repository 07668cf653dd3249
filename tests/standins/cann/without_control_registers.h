// CANN 9.0 has neither call for the 910B.
#include "kernel_operator.h"
#pragma GCC poison GetCtrlSpr SetCtrlSpr
