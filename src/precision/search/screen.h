/* A few batches that stand in for all of the data, to rank mixes and to spare the hopeless ones a whole check. */
#pragma once

#include "precision/search/mix.h"

typedef struct Screen {
    Lowerer *lowerer;
    Judge *few, *all; /* if the first is null, every mix gets the whole check */
    double ratio;     /* of the excess on all to that on the few, when both were last known */
} Screen;

/* Whether the last whole check found far more error than the few had shown. */
bool screen_is_blind(const Screen *screen);

/* The lowerer's result must be the verdict on a mix that missed, whose worst samples are then among the few. */
Status screen_open(Lowerer *lowerer, Screen *screen, Error *err);
/* As try_mix, but the verdict may be from the few. */
Status screen_glance(const Screen *screen, const Mix *mix, Error *err);
/* As try_mix. */
Status screen_check(Screen *screen, const Mix *mix, Error *err);
/* Whether it passes with a margin. Only all of the data can say yes. */
Status screen_try(Screen *screen, const Mix *mix, bool *passes, Error *err);
