/* Running a lowered model as it would ship, to judge it or to time it. */
#pragma once

#include "measure/timing.h"

/* An engine that is being refitted. The result has its kernels and its tactics, and nothing is timed. */
typedef struct Predecessor {
    Bytes kernels;
    const json_t *tactics; /* as selector_export_winners gives them */
    const json_t *choices; /* as describe_choices gives them; null if its precision was not lowered */
} Predecessor;

/* What the result is for. */
typedef struct Destination {
    EngineOptions options;
    bool is_engine;                 /* otherwise it is an ONNX file, which another runtime may run */
    const char *target;             /* a GPU that is not here; may be null */
    const Predecessor *predecessor; /* may be null */
} Destination;

typedef struct Candidate {
    const Model *model;
    bool has_tf32;
} Candidate;

/* An engine is measured as it ships. ONNX is measured with every node's result rounded. */
Status candidate_engine(Arena *arena, const Destination *destination, const Candidate *candidate, Engine **engine,
                        Error *err);
/* Has the engine choose its tactics, if they are the ones that will ship. */
Status candidate_compile(Arena *arena, const Destination *destination, Engine *engine, Error *err);
/* The same model and route for the destination's target. */
Status engine_for_target(Arena *arena, const Destination *destination, const Model *model, const Engine *like,
                         Engine **engine, Error *err);
/* Whether the destination's products can give and take the statistics of rows, and its route lets them. */
Status folds_norms(Arena *arena, const Destination *destination, const Model *model, bool *does, Error *err);

Status time_candidate(Arena *arena, const Destination *destination, const Model *model, Engine *engine,
                      NodeTimes *times, Error *err);
/* Only a GPU that is here has times that are steady enough to race. */
bool can_race(const Destination *destination);
/* The time of `engine` over that of `rival`, with the two run in turn. */
Status race_candidate(Arena *arena, const Destination *destination, Engine *engine, const Candidate *rival,
                      double *ratio, Error *err);
