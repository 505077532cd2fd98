/* Taking sequences and optionals into and out of the graphs of If, Loop and SequenceMap, as the tensors they are made
 * of. */
#pragma once

#include "ops/expand/sequences.h"

/* Before the node's graphs are expanded. It also types their inputs. */
void enter_bodies(Expansion *e, Containers *containers);
/* After. A SequenceMap is then a Loop. */
void leave_bodies(Expansion *e, Containers *containers);
