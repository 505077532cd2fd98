#pragma once

#include "base/arena.h"

/* The library's engine, which a device keeps for its layers. */
struct OneDnn *onednn_open(Arena *arena);
