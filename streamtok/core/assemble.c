// `assemble`: checks every bound with the GIL held, then writes the batches without it.
#include "objects.h"

#include <stdlib.h>

enum { TABLES = 3, OUTPUTS = 5, RUN_FIELDS = 5, RULE_FIELDS = 5 };
#define LARGEST ((int64_t)1 << 31)

// All that the work needs is copied here, so no other thread can change it after the checks.
typedef struct {
    PyObject *blocks;
    const int64_t *runs, *edges, *rules;
    int64_t num_runs, num_edges, num_rules, filler_id;
    int plain;

    Views views;
    Line *lines;
    Run *copies;
    PyObject **held; // The block of each copy.
    const MappedFile **files;
    int64_t num_lines, num_copies, num_files, first_run, most_runs;
    Fault fault;
} Work;

typedef struct {
    int64_t first, stop, num_lines, width;
    PyObject *outputs[OUTPUTS];
} Batch;

// Lines outside the table have no runs.
static int64_t edge(const Work *work, int64_t line) {
    return work->edges[line < 0 ? 0 : line < work->num_edges ? line : work->num_edges - 1];
}

static bool parse_batch(PyObject *given, Batch *batch) {
    PyObject **out = batch->outputs;
    return PyArg_ParseTuple(given, "LLLLOOOOO", &batch->first, &batch->stop, &batch->num_lines,
                            &batch->width, out, out + 1, out + 2, out + 3, out + 4) &&
           require(-LARGEST < batch->first && batch->first <= batch->stop &&
                       batch->stop < LARGEST && batch->stop - batch->first <= batch->num_lines &&
                       batch->num_lines < LARGEST && 0 < batch->width && batch->width < LARGEST &&
                       out[0] != Py_None,
                   "a batch's shape is not valid");
}

static bool add_run(Work *work, int64_t number) {
    if (!require(number == work->first_run + work->num_copies && work->num_copies < work->most_runs,
                 "the lines' runs must follow each other"))
        return false;
    const int64_t *given = work->runs + RUN_FIELDS * number;
    int64_t offset = given[1], length = given[2], rule = given[3];
    PyObject *object = PyList_GetItem(work->blocks, given[0]);
    if (!object || !require(Py_TYPE(object) == block_type, "a run's block is not loaded"))
        return false;
    BlockObject *block = (BlockObject *)object;
    if (!require(0 <= offset && 0 < length && length <= block->block.count - offset,
                 "a run is outside its block") ||
        !require(0 <= rule && rule < work->num_rules, "a run has no such rule"))
        return false;
    work->held[work->num_copies] = Py_NewRef(object);
    work->copies[work->num_copies++] =
        (Run){&block->block, ((const Rule *)work->rules)[rule], offset, length, given[4] != 0};
    for (int i = 0; i < 2; i++)
        if (block->files[i])
            work->files[work->num_files++] = block->files[i];
    return true;
}

static bool add_runs(Work *work, Line *line, int64_t number) {
    int64_t columns = 0;
    line->runs = work->copies + work->num_copies;
    for (int64_t run = edge(work, number); run < edge(work, number + 1); run++) {
        if (!add_run(work, run))
            return false;
        const Run *added = &line->runs[line->num_runs++];
        bool is_first = line->num_runs == 1;
        columns += added->length - !added->continues;
        if (!require(!(is_first && added->continues), "a line must begin with a span") ||
            !require(line->targets.data || is_first || added->continues,
                     "a line of several spans needs targets") ||
            !require(columns <= line->width, "a line is longer than the batch is wide"))
            return false;
    }
    return true;
}

static bool add_batch(Work *work, const Batch *batch) {
    Column columns[OUTPUTS] = {0};
    int64_t strides[OUTPUTS] = {0};
    for (int i = 0; i < OUTPUTS; i++) {
        if (batch->outputs[i] == Py_None)
            continue;
        const Py_buffer *view =
            keep_view(&work->views, batch->outputs[i], PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
        if (!view)
            return false;
        int size = (int)view->itemsize;
        int64_t width = batch->width + (i == 0 && batch->outputs[1] == Py_None);
        if (!require(size == 1 || (i != 2 && (size == 2 || size == 4 || size == 8)),
                     "an output has items of the wrong size") ||
            !require((uintptr_t)view->buf % size == 0, "an output is not aligned") ||
            !require(view->len / size == batch->num_lines * width, "an output has the wrong shape"))
            return false;
        columns[i] = (Column){view->buf, size};
        strides[i] = width * size;
    }
    int64_t given_lines = work->num_edges - 1;
    for (int64_t nth = 0; nth < batch->num_lines; nth++) {
        int64_t number = batch->first + nth;
        bool is_filler = number >= batch->stop;
        // Another call writes the lines that lie outside, and the last such call the filler.
        if (is_filler ? batch->stop > given_lines : number < 0 || number >= given_lines)
            continue;
        Line *line = &work->lines[work->num_lines++];
        *line = (Line){.width = batch->width, .filler_id = work->filler_id};
        Column *outputs[] = {&line->inputs, &line->targets, &line->loss_mask, &line->segment_ids,
                             &line->position_ids};
        for (int i = 0; i < OUTPUTS; i++)
            if (columns[i].data)
                *outputs[i] = (Column){columns[i].data + nth * strides[i], columns[i].size};
        if (!is_filler && !add_runs(work, line, number))
            return false;
    }
    return true;
}

static bool prepare(Work *work, PyObject *given, Batch *batches, int64_t count) {
    int64_t most_lines = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!parse_batch(PyTuple_GetItem(given, i), &batches[i]))
            return false;
        most_lines += batches[i].num_lines;
    }
    if (!require(count > 0 && work->num_edges > 0, "there must be a batch, and an edge"))
        return false;
    int64_t first = edge(work, batches[0].first), stop = edge(work, batches[count - 1].stop);
    if (!require(0 <= first && first <= stop && stop <= work->num_runs,
                 "the edges are outside the runs"))
        return false;
    work->first_run = first, work->most_runs = stop - first;
    work->lines = malloc((size_t)(most_lines + 1) * sizeof *work->lines);
    work->copies = malloc((size_t)(work->most_runs + 1) * sizeof *work->copies);
    work->held = malloc((size_t)(work->most_runs + 1) * sizeof *work->held);
    work->files = malloc((size_t)(2 * work->most_runs + 1) * sizeof *work->files);
    if (!(work->lines && work->copies && work->held && work->files))
        return PyErr_NoMemory();
    for (int64_t i = 0; i < count; i++)
        if (!add_batch(work, &batches[i]))
            return false;
    return true;
}

static void write_lines(void *argument) {
    Work *work = argument;
    for (int64_t i = 0; i < work->num_lines && !work->fault.problem; i++) {
        if (i + 1 < work->num_lines)
            prefetch_line(&work->lines[i + 1]);
        work->fault = write_line(&work->lines[i], work->plain);
    }
}

static PyObject *carry_out(Work *work) {
    if (work->num_files)
        guard_install();
    PyThreadState *thread = PyEval_SaveThread();
    if (!work->num_files)
        write_lines(work);
    // Looked at after the copy, so that a write during it is caught too.
    else if (!guarded(write_lines, work) || !are_unchanged(work->files, (size_t)work->num_files))
        work->fault = (Fault){STALE, work->copies, 0, 0};
    loops_finish();
    PyEval_RestoreThread(thread);
    Fault fault = work->fault;
    if (!fault.problem)
        Py_RETURN_NONE;
    if (!require(fault.problem != BAD_TABLE, "a sample is outside its block"))
        return NULL;
    int64_t run = work->first_run + (fault.run - work->copies);
    return Py_BuildValue("iLLL", (int)fault.problem, run, fault.offset, fault.id);
}

PyObject *assemble(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Work work = {0};
    PyObject *runs, *edges, *rules, *given, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "O!OOOLO!|p", &PyList_Type, &work.blocks, &runs, &edges,
                          &rules, &work.filler_id, &PyTuple_Type, &given, &work.plain))
        return NULL;
    int64_t count = PyTuple_Size(given);
    Batch *batches = calloc((size_t)count + 1, sizeof *batches);
    work.views.kept = malloc((size_t)(TABLES + count * OUTPUTS) * sizeof(Py_buffer));
    if (!batches || !work.views.kept)
        PyErr_NoMemory();
    else if (keep_table(&work.views, runs, RUN_FIELDS, &work.runs, &work.num_runs) &&
             keep_table(&work.views, edges, 1, &work.edges, &work.num_edges) &&
             keep_table(&work.views, rules, RULE_FIELDS, &work.rules, &work.num_rules) &&
             prepare(&work, given, batches, count))
        result = carry_out(&work);
    release_views(&work.views);
    while (work.num_copies)
        Py_DECREF(work.held[--work.num_copies]);
    free(work.views.kept), free(work.lines), free(work.copies), free(work.held), free(work.files);
    free(batches);
    return result;
}
