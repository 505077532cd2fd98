/* Choosing among each kernel's tactics by timing them. */
#pragma once

#include "engine/engine.h"

/* Times the candidates of each kernel at the optimal shapes, unless the timing cache knows the winner or the device
 * cannot be timed, and then compiles the engine. No context may be using it. */
Status tune_and_compile(Arena *arena, Engine *engine, Error *err);
