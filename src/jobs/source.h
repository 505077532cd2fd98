/* A model as a user gives it, ONNX or an engine, with the options resolved against it. */
#pragma once

#include "engine/file.h"
#include "measure/samples.h"
#include "options/settings.h"

typedef struct Source {
    Arena *arena;
    const Settings *settings;
    Model *model;   /* typed, and fitted to the shapes */
    json_t *record; /* null unless it is an engine */
    Bytes kernels;
    EngineOptions options;           /* the device, the route and the range, with the engine's own as defaults */
    bool has_open_shapes;            /* some extents were not given, and are taken as 1 */
    bool invents_missing;            /* inputs that a list such as x:x.bin leaves out get random values */
    const char *saved_outputs;       /* of a reference: if set, the model only describes those */
    PhotoOptions photo;              /* see choose_preparation */
    const char *photo_config;        /* the file that it came from, if any */
    const char *photo_fault;         /* why the scaling is unknown, if someone tried to say */
    const PhotoOptions *photos_read; /* as fitted to an input; null until data with photos is opened */
    Table announced;                 /* the paths of data whose other files the user has heard of */
    const char *why_no_gpu;          /* if the CPU was taken for lack of one */
} Source;

/* Whether the path of a reference names outputs, and not a model. */
bool is_saved_outputs(const char *reference);
Status source_open(Arena *arena, const char *path, const Settings *settings, Source *source, Error *err);
/* The same from a copy of its files, for an engine that must outlast whatever happens to them. */
Status source_load(Arena *arena, const char *path, const Settings *settings, Source *source, Error *err);
Status source_read(Arena *arena, const ModelFile *file, const Settings *settings, Source *source, Error *err);

/* Puts the files of some data on the list of those that the job reads. Faults are left for source_samples to tell. */
void source_list_data(Arena *arena, const Source *source, const char *path);
/* The samples of `path`, or seeded random ones if that is null. The first of them stands in for shapes not given. */
Status source_samples(Source *source, const char *path, Samples *samples, Error *err);

/* For whatever will use the results, and not only time or judge them. An ONNX file gets a warning. */
Status refuse_placeholder_scales(const Source *source, Error *err);

/* Gives an engine the compiled kernels and the timed tactics that the source's file has. */
void source_restore_kernels(const Source *source, Engine *engine);
/* With those. */
Status source_engine(Arena *arena, const Source *source, Engine **engine, Error *err);

/* Tells the user which device was chosen, and returns its description. */
const char *announce_device(const Engine *engine);

/* Adds advice to a failure that may come from extents of 1. */
Status advise_on_shapes(const Source *source, Status status, Error *err);

/* {"name": [1, 3, 8, 8], ...} */
json_t *describe_shapes(const Model *model, const Shape *shapes);
