/* Custom operators, from the plug-ins that the user names. */
#pragma once

#include "ops/op.h"

/* Loads the libraries, and ties each node that one of them defines to its definition. Do this before model_check. */
Status ops_bind_plugins(Model *model, const Names *libraries, Error *err);
