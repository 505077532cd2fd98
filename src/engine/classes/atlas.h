/* The classes of an engine's range. They follow from the model, the range and the device alone, so an engine finds the
 * same ones when it is loaded as when it was built. */
#pragma once

#include "engine/classes/member.h"

typedef struct Atlas {
    Subject subject;
    VEC(ShapeClass *) classes;
} Atlas;

/* It does a bounded amount of work, so some shapes may have no class. The debug log says which, and why. */
const Atlas *atlas_create(Arena *arena, const Subject *subject, const Selector *selector, const DeviceOptions *options);

typedef struct Membership {
    const ShapeClass *of; /* null for shapes that are planned on their own, as the optimal ones always are */
    Point point;
} Membership;

/* `shapes` has one for each input. The atlas may be null. */
Membership atlas_find(const Atlas *atlas, const Shape *shapes);
