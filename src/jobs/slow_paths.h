/* Telling the user where an engine is slower than they would expect. */
#pragma once

#include "engine/engine.h"

/* Says where a quantized layer has to multiply in a wider type. */
void warn_of_slow_layers(Arena *arena, Engine *engine);
/* Says so if fallbacks take over a tenth of the time, by the estimates. Returns their share. */
double warn_of_fallbacks(Arena *arena, Engine *engine);
