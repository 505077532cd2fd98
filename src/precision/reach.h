/* Bringing a layer's tensors out of branches and loops, so that a probe can measure them. */
#pragma once

#include "precision/probe.h"

/* An input of the node of that name, or for -1 its result, as a value of the main graph. `stand_in` is a shape with one
 * element for each channel, or with just one if the channels do not matter.
 *
 * From a branch of an If it comes as FP32, and where the branch is not taken as NaN of the shape `stand_in`.
 * From a loop it comes as FP32 too, with its channels where they were, but it is only a summary of all turns: some of
 * its pixels or rows, drawn at random, and each channel's extremes. What is not finite there is padding. */
Value *probe_reach(Probe *probe, const char *node, int input, Shape stand_in);
