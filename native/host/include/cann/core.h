// What nearly all op_host code uses of CANN. It is precompiled, with the standard headers that CANN's own bring along.
#pragma once
#include <unistd.h>
#include <algorithm>
#include <array>
#include <atomic>
#include <cinttypes>
#include <climits>
#include <cmath>
#include <cstdarg>
#include <cstring>
#include <functional>
#include <iostream>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

// CANN's headers leak these, and projects rely on it.
using std::map;
using std::string;
using std::vector;
namespace AscendC {}
#define OPBASE_API

#include "securec.h"
#include "types.h"
#include "tensor.h"
#include "log.h"
#include "platform.h"
#include "context.h"
#include "registry.h"
#include "op_def.h"
#include "tiling_data.h"
