#pragma once

#include "graph/graph.h"

/* Removes the Casts that change nothing, and joins those in a row where that changes no value. The model must be typed.
 */
void remove_wasted_casts(Model *model);
