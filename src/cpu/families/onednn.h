#pragma once

#include "base/arena.h"

/* The library's engine, which a device keeps for the family onednn. */
struct OneDnn *onednn_open(Arena *arena);
