/* How photos are prepared, as JSON: in an engine's record, and in Hugging Face's preprocessor_config.json. */
#pragma once

#include "base/json.h"
#include "data/photo.h"

/* A new reference. It leaves out what the model's input decides: the channels and their place. */
json_t *preparation_to_json(const PhotoOptions *photo);
Status preparation_from_json(const json_t *saved, PhotoOptions *photo, Error *err);

/* The path of the config beside a model, or in the folder above "onnx", where the Hub keeps it. Null if there is none.
 */
const char *preprocessor_config_of(Arena *arena, const char *model_path);
Status preprocessor_config_read(Arena *arena, const char *path, PhotoOptions *photo, Error *err);
