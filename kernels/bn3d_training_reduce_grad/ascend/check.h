// The inputs and the float64 reference of an exported folder's self-check. The kernel does not include this.
#pragma once

namespace self_check {

// Beside the tuned cases, in each dtype and layout: ragged planes, few channels, and a single value per channel.
inline std::vector<std::vector<int64_t>> other_shapes() {
    return {{3, 5, 7, 9, 11}, {2, 70, 3, 5, 130}, {1, 1, 1, 1, 1}};
}

inline Sample make_sample(const op::Case& c, Type type, const double* scalars) {
    const int64_t elements = op::product(c, 0), channels = c.shape[c.channel_axis];
    const int64_t plane = op::product(c, c.channel_axis + 1);
    const double num = static_cast<double>(elements / channels), epsilon = kFloat.round(scalars[0]);
    Random random;
    Values grads(elements), x(elements), diff_scale, diff_offset, scale, mean, variance;
    for (int64_t channel = 0; channel < channels; ++channel) {
        // Both correction terms are divided by num. Sums of that size keep them as large as grads.
        for (Values* sum : {&diff_scale, &diff_offset}) sum->push_back(kFloat.round(num * random.either_sign(0.5, 1)));
        for (Values* other : {&scale, &mean}) other->push_back(kFloat.round(random.either_sign(0.5, 2)));
        variance.push_back(kFloat.round(random.uniform(0.25, 4)));
    }
    Expected y("y", type, 16, elements);
    for (int64_t n = 0; n < elements; ++n) {
        const int64_t k = n / plane % channels;
        grads[n] = type.round(random.uniform(-2, 2));
        x[n] = type.round(mean[k] + random.uniform(-2, 2));
        const double s = std::sqrt(variance[k] + epsilon);
        const double slope = diff_scale[k] * (x[n] - mean[k]) / (num * s), offset = diff_offset[k] / num;
        y.value[n] = (grads[n] - slope - offset) * scale[k] / s;
        y.size[n] = (std::fabs(grads[n]) + std::fabs(slope) + std::fabs(offset)) * std::fabs(scale[k]) / s;
    }
    Sample sample{{stored(grads, type), stored(x, type)}, {}};
    for (const Values* parameter : {&diff_scale, &diff_offset, &scale, &mean, &variance})
        sample.inputs.push_back(stored(*parameter, kFloat));
    sample.outputs.push_back(std::move(y));
    return sample;
}

}  // namespace self_check
