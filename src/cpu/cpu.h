/* The CPU back end. */
#pragma once

#include "plan/backend.h"

extern const Backend cpu_backend;
