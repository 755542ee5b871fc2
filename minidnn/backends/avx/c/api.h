// Everything that Python and C share.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "runtime.h"
#include "arguments.h"
