/* A model's configuration, in Triton's JSON, beside its engine. */
#pragma once

#include <jansson.h>

#include "servers/triton/common.h"

/* Adds what the configuration leaves out: inputs, outputs, the largest batch, and dynamic batching. */
Failure *config_complete(json_t *config, kiln_engine *engine);
/* Fails if the engine cannot serve what the configuration promises. */
Failure *config_check(const json_t *config, const kiln_engine *engine);
