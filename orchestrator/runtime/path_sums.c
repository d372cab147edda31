/* The sums of forward_backward.py for a CPU. c_sums.py compiles this, and defines LANES. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { INITIAL, FINAL, LOOP, LEAK };

/* A value for each of the utterances that go through the denominator side by side. */
typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4)));

/* A row of a sparse matrix, times a vector. */
static inline Lanes row_times(
    int64_t row, const int64_t *starts, const int64_t *columns, const float *values, const Lanes *vector)
{
    Lanes even = {0}, odd = {0};
    int64_t at = starts[row], end = starts[row + 1];
    for (; at + 1 < end; at += 2) {
        even += vector[columns[at]] * values[at];
        odd += vector[columns[at + 1]] * values[at + 1];
    }
    return at < end ? even + odd + vector[columns[at]] * values[at] : even + odd;
}

/* `likelihoods` and `posteriors` are [frame, pdf]. The results come in as zeros.
   `scratch` has room for (2 * frames + 2) * states + frames values. */
void denominator(
    int64_t frames, int64_t num_pdfs, int64_t states, const int64_t *lengths, const Lanes *likelihoods,
    const int64_t *pdfs, const float *weights,
    const int64_t *into_starts, const int64_t *sources, const float *into_weights,
    const int64_t *out_starts, const int64_t *targets, const float *out_weights,
    Lanes *scratch, double *log_sums, Lanes *posteriors)
{
    const float *final = weights + FINAL * states, *loop = weights + LOOP * states;
    const float *leak = weights + LEAK * states;
    const int64_t *loop_pdfs = pdfs + states;
    const Lanes zero = {0};
    Lanes *alpha = scratch, *entering = alpha + states, *scales = entering + states, *terms = scales + frames;
    Lanes ending = zero;

    for (int64_t state = 0; state < states; state++)
        alpha[state] = zero + weights[INITIAL * states + state];
    for (int64_t time = 0; time < frames; time++) {
        const Lanes *now = likelihoods + time * num_pdfs;
        Lanes *entered = terms + 2 * time * states, *stayed = entered + states, total = zero;
        for (int64_t state = 0; state < states; state++) {
            entered[state] = row_times(state, into_starts, sources, into_weights, alpha) * now[pdfs[state]];
            stayed[state] = alpha[state] * loop[state] * now[loop_pdfs[state]];
            total += entered[state] + stayed[state];
        }
        Lanes scale = scales[time] = 1 / total, ends = zero;
        for (int64_t state = 0; state < states; state++) {
            alpha[state] = (entered[state] + stayed[state]) * scale + leak[state];
            ends += alpha[state] * final[state];
        }
        for (int lane = 0; lane < LANES; lane++) {
            if (time < lengths[lane])
                log_sums[lane] += log(total[lane]);
            if (time == lengths[lane] - 1)
                log_sums[lane] += log(ending[lane] = ends[lane]);
        }
    }

    Lanes *beta = memset(alpha, 0, states * sizeof(Lanes));
    for (int64_t time = frames - 1; time >= 0; time--) {
        const Lanes *now = likelihoods + time * num_pdfs, *entered = terms + 2 * time * states;
        const Lanes *stayed = entered + states, scale = scales[time];
        Lanes *shares = posteriors + time * num_pdfs, ends = zero, leaked = zero;
        for (int lane = 0; lane < LANES; lane++)
            if (time == lengths[lane] - 1)
                ends[lane] = 1 / ending[lane];
        for (int64_t state = 0; state < states; state++)
            leaked += (beta[state] += ends * final[state]) * leak[state];
        for (int64_t state = 0; state < states; state++) {
            /* In another order, the products could overflow. */
            Lanes after = beta[state] + leaked;
            shares[pdfs[state]] += entered[state] * scale * after;
            shares[loop_pdfs[state]] += stayed[state] * scale * after;
            entering[state] = now[pdfs[state]] * scale * after;
            beta[state] = now[loop_pdfs[state]] * scale * loop[state] * after;
        }
        for (int64_t state = 0; state < states; state++)
            beta[state] += row_times(state, out_starts, targets, out_weights, entering);
    }
}

/* Smaller numbers would slow the CPU down. */
static inline double flushed(double value) { return value < 1e-250 ? 0 : value; }

/* One utterance, in probabilities. Returns its log-sum, or NaN if those have lacked the range.
   `scratch` has room for (2 * frames + 2) * states + frames values. */
double numerator(
    int64_t frames, int64_t num_pdfs, int64_t states, int64_t arcs, const float *likelihoods,
    const int64_t *pdfs, const float *weights,
    const int64_t *targets, const int64_t *sources, const float *arc_weights,
    double *scratch, float *posteriors)
{
    const float *final = weights + FINAL * states, *loop = weights + LOOP * states;
    const int64_t *loop_pdfs = pdfs + states;
    double *alpha = scratch, *entering = alpha + states, *scales = entering + states, *terms = scales + frames;
    double log_sum = 0, ending = 0, whole = 0;

    for (int64_t state = 0; state < states; state++)
        alpha[state] = weights[INITIAL * states + state];
    for (int64_t time = 0; time < frames; time++) {
        const float *now = likelihoods + time * num_pdfs;
        double *entered = memset(terms + 2 * time * states, 0, states * sizeof(double));
        double *stayed = entered + states, total = 0;
        for (int64_t arc = 0; arc < arcs; arc++)
            entered[targets[arc]] += alpha[sources[arc]] * arc_weights[arc];
        for (int64_t state = 0; state < states; state++) {
            entered[state] *= now[pdfs[state]];
            stayed[state] = alpha[state] * loop[state] * now[loop_pdfs[state]];
            total += entered[state] + stayed[state];
        }
        double scale = scales[time] = 1 / total;
        for (int64_t state = 0; state < states; state++)
            alpha[state] = flushed((entered[state] + stayed[state]) * scale);
        log_sum += log(total);
    }
    for (int64_t state = 0; state < states; state++)
        ending += alpha[state] * final[state];

    double *beta = alpha;
    for (int64_t state = 0; state < states; state++)
        beta[state] = final[state] / ending;
    for (int64_t time = frames - 1; time >= 0; time--) {
        const float *now = likelihoods + time * num_pdfs;
        const double *entered = terms + 2 * time * states, *stayed = entered + states, scale = scales[time];
        float *shares = posteriors + time * num_pdfs;
        for (int64_t state = 0; state < states; state++) {
            double after = flushed(beta[state] * scale);
            if ((entered[state] + stayed[state]) * after > 1e-12) {
                shares[pdfs[state]] += entered[state] * after;
                shares[loop_pdfs[state]] += stayed[state] * after;
            }
            entering[state] = after * now[pdfs[state]];
            beta[state] = after * now[loop_pdfs[state]] * loop[state];
        }
        for (int64_t arc = 0; arc < arcs; arc++)
            beta[sources[arc]] += entering[targets[arc]] * arc_weights[arc];
    }
    /* The backward pass keeps a path that matters and that the forward pass has lost, and so finds more. */
    for (int64_t state = 0; state < states; state++)
        whole += beta[state] * weights[INITIAL * states + state];
    return fabs(whole - 1) < 1e-6 ? log_sum + log(ending) : NAN;
}
