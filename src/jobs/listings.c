/* The jobs that need no model: they list the knobs, and spell out a recipe. */
#include "jobs/job.h"
#include "precision/quantize/recipe.h"

Status knobs_job(Job *job, Error *err)
{
    (void)err;
    json_t *list = json_array();
    for (Knob knob = 0; knob < KNOB_COUNT; knob++) {
        const KnobInfo *info = knob_info(knob);
        Text allowed = text_create(job->arena);
        for (int i = 0; info->values[i]; i++)
            text_format(&allowed, "%s%s", i ? "|" : "", info->values[i]);
        json_array_append_new(list, json_pack("{ss+ ss++++ ss ss}", "option", "-", info->name, "allowed_values", "-",
                                              info->name, "=[", allowed.chars, "]", "default_value", info->values[0],
                                              "help", info->help));
    }
    json_object_update_new(job->report, json_pack("{ss so}", "tuner_version", KILN_VERSION, "tuner_options", list));
    return KILN_OK;
}

Status recipe_job(Job *job, Error *err)
{
    const PrecisionOptions *lowering = &job->settings.lowering;
    const Recipe *recipe = NULL;
    const json_t *mix = NULL;
    if (job->settings.mixes && lowering->recipe) {
        TRY(mix_recipe_load(job->arena, lowering->recipe, &mix, err));
        json_object_update(job->report, (json_t *)mix);
        return KILN_OK;
    }
    const bool is_stated = lowering->precision == KILN_I8 || lowering->precision == KILN_E4M3;
    TRY(recipe_load(job->arena, lowering->recipe, is_stated ? lowering->precision : KILN_NO_TYPE, &recipe, err));
    json_object_update(job->report, recipe_config(recipe));
    if (recipe_has_blocks(recipe)) /* it leaves the precision open */
        return KILN_OK;
    json_object_set_new(job->report, "precision", json_string(recipe_type(recipe) == KILN_I8 ? "int8" : "fp8"));
    return KILN_OK;
}
