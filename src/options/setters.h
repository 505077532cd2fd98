/* From the text of an option's value to the settings. */
#pragma once

#include "options/settings.h"

typedef struct Setting {
    Settings *settings;
    void *field; /* where the table says that the option lives */
    const char *text, *choices;
} Setting;

typedef Status Setter(const Setting *s, Error *err);

Setter set_text, set_switch, set_choice, set_percentile, set_share, set_amount, set_count, set_bytes, set_target,
    set_precision, set_type, set_device, set_small_count, set_rank, set_seconds, set_shapes, set_effort, set_size,
    set_scale, set_channels, set_opset, set_seed, set_held_out_share;
/* These add to what was set before. */
Setter add_route, add_limit, add_pattern, add_words, add_choices;
