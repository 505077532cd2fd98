/* Lowering a graph to programs, a segment at a time. A segment runs from one node until the graph ends, or until data
 * decides what comes next: a shape, a branch, or another turn of a loop. docs/shapes.md has the whole story. */
#pragma once

#include "ops/schedule.h"
#include "primitives/program.h"

/* Tensors pass between segments in registers: one for each Value.id, and then these. The first holds the
 * run's random state, and the others serve a node that is interrupted. */
enum { RANDOM_REGISTER, QUESTION_REGISTER, FIRST_CARRY_REGISTER, EXTRA_REGISTERS = FIRST_CARRY_REGISTER + 4 };

/* A graph without the nodes that would lower as an earlier one does. */
typedef struct Abridgement {
    VEC(const Node *) nodes;
    const Value **stand_ins; /* by Value.id: the earlier node's output, or null */
} Abridgement;

typedef struct SegmentStart {
    const Schedule *schedule;
    const Graph *graph;
    const Node *first;
    /* The type and shape of each register. Only those whose values are fixed have data. */
    const Tensor *registers;
    /* If `first` was interrupted: the answers to what it has asked, and how many tensors it has carried. */
    const Tensor *answers;
    int answer_count, carry_count;
    /* If set, gets the shape of each value that is lowered, by Value.id. They last as long as the segment. */
    const Shape **shapes;
    /* For a class of shapes: what is made from a range is not folded, and tables of indices that follow from shapes are
     * left for the device to check. The program then has one form at more shapes, and costs no more to make at large
     * ones. */
    bool is_general;
    const Abridgement *abridgement; /* if set, the program has the right shapes, but must not be run */
} SegmentStart;

typedef enum ResultKind { RESULT_COMPUTED, RESULT_PASSED, RESULT_FIXED } ResultKind;

typedef struct SegmentResult {
    int target; /* a register */
    ResultKind kind;
    int port;      /* which of the program's outputs, or of its inputs if it is passed on */
    Tensor tensor; /* with data if it is fixed */
} SegmentResult;

typedef enum Ending {
    ENDS_GRAPH,
    ENDS_IN_QUESTION, /* `stop` needs the value of the question register, and then starts again */
    ENDS_AT_CONTROL,  /* `stop` is an If or a Loop, which the caller must run */
} Ending;

typedef VEC(int) Registers;

typedef struct Segment {
    Program *program;
    Registers consulted; /* the segment holds for as long as these look the same */
    Registers inputs;    /* of the program */
    VEC(SegmentResult) results;
    Ending ending;
    const Node *stop;
    int carry_count;
    /* By Value.id: */
    Prim **values;
    bool *is_examined; /* it is an input of a node whose lowering has asked for some value */
} Segment;

Status lower_segment(Arena *arena, const SegmentStart *start, Segment *segment, Error *err);
