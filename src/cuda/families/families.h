#pragma once

#include "plan/family.h"

/* Those of list.h, and null last. */
extern const Family *const GPU_FAMILIES[];
