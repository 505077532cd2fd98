/* The passes. Each is in the file of its knob's name, and plan/plan.c has their order. */
#pragma once

#include "passes/rewriter.h"

Rule chain_products;
Rule conv_as_matmul;
Rule dot_products;
Rule enlarge_last;
Rule fold_affine;
Rule fold_factors;
Rule fold_norms;
Rule fold_taps;
Rule fuse_attention;
Rule join_quantizers;
Rule keep_packed;
Rule gate_weights;
Rule gather_rows;
Rule interleave_phases;
Rule merge_branches;
Rule merge_activated; /* part of merge-products */
Rule merge_products;
Rule narrow_products;
Rule narrow_to_gathers;
Rule narrow_to_slices;
Rule nest_concatenations; /* fuse.c */
Rule pad_keys;
Rule pair_gates;
Rule pool_sums;
Rule quantize_pieces;
Rule regroup_gelu;
Rule sample_in_place;
Rule sign_codes;
Rule simplify;
Rule sink_views;
Rule split_reductions;
Rule split_sorts;
Rule swap_halves;
Rule unroll_recurrences;
Rule widen_pieces;
