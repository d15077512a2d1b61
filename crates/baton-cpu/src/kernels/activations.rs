//! Activation functions and soft caps. They are built on [`Lanes::exp2`], so every kernel set gives the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use baton_model::program::Activation;

use crate::lanes::Lanes;
use crate::lanes::portable::Portable;

/// 2 to the power of `exponent`, capped at 2⁶⁴ so that the result is safe to divide by.
#[inline(always)]
pub(crate) fn bounded_power<L: Lanes>(lanes: L, exponent: L::Vector) -> L::Vector {
    lanes.exp2(lanes.min(lanes.splat(64.0), exponent))
}

/// `factor` × sigmoid(`slope` × `x`).
#[inline(always)]
pub(crate) fn times_sigmoid<L: Lanes>(lanes: L, factor: L::Vector, slope: f32, x: L::Vector) -> L::Vector {
    let power = bounded_power(lanes, lanes.mul(x, lanes.splat(-slope * LOG2_E)));
    lanes.div(factor, lanes.add(lanes.splat(1.0), power))
}

/// The sigmoid of a single number.
pub(crate) fn sigmoid(x: f32) -> f32 {
    times_sigmoid(Portable, Portable.splat(1.0), 1.0, Portable.splat(x))[0]
}

/// ln(1 + eˣ).
#[inline(always)]
pub(crate) fn softplus<L: Lanes>(lanes: L, x: L::Vector) -> L::Vector {
    // softplus(x) = max(x, 0) + ln(1 + y), where y = e^−|x|. That logarithm is 2 artanh(z) for z = y ÷ (y + 2),
    // which is at most a third, so the series converges quickly.
    let y = lanes.exp2(lanes.mul(lanes.keep_bits(x, 0x7fff_ffff), lanes.splat(-LOG2_E)));
    let z = lanes.div(y, lanes.add(y, lanes.splat(2.0)));
    let square = lanes.mul(z, z);
    let mut series = lanes.splat(0.0);
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = lanes.mul_then_add(series, square, lanes.splat(2.0 / power));
    }
    lanes.mul_then_add(series, z, lanes.max(lanes.splat(0.0), x))
}

/// `function`(`gate`) × `up`, as in a gated MLP.
#[inline(always)]
pub(crate) fn activation<L: Lanes>(
    lanes: L,
    function: Activation,
    gate: L::Vector,
    up: L::Vector,
) -> L::Vector {
    let one = lanes.splat(1.0);
    // All but ReLU are gate × sigmoid(slope × x) × up.
    let (gate, slope, x, up) = match function {
        Activation::Relu => return lanes.mul(lanes.max(lanes.splat(0.0), gate), up),
        Activation::Sigmoid => (one, 1.0, gate, up),
        Activation::Silu => (gate, 1.0, gate, up),
        Activation::Gelu => {
            // (1 + tanh(y)) ÷ 2 is sigmoid(2y), and GELU's y is √(2 ÷ π) × this cubic.
            let cubic =
                lanes.mul(gate, lanes.mul_then_add(lanes.mul(gate, gate), lanes.splat(0.044_715), one));
            (gate, 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2, cubic, up)
        }
        Activation::Clamped { slope, limit } => {
            let gate = lanes.min(lanes.splat(limit), gate);
            let up = lanes.max(lanes.splat(-limit), lanes.min(lanes.splat(limit), up));
            (gate, slope, gate, lanes.add(up, one))
        }
    };
    lanes.mul(times_sigmoid(lanes, gate, slope, x), up)
}

/// `x` × Φ(`x`), where Φ is the normal distribution function.
#[inline(always)]
pub(crate) fn exact_gelu<L: Lanes>(lanes: L, x: L::Vector) -> L::Vector {
    // Abramowitz and Stegun's 7.1.26 gives erfc(z) as a polynomial in 1 ÷ (1 + pz), times e to the −z².
    const P: f32 = 0.327_591_1;
    const FIT: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let size = lanes.keep_bits(x, 0x7fff_ffff);
    let one = lanes.splat(1.0);
    let t = lanes.div(one, lanes.mul_then_add(size, lanes.splat(P * FRAC_1_SQRT_2), one));
    let mut series = lanes.splat(FIT[0] / 2.0);
    for coefficient in &FIT[1..] {
        series = lanes.mul_then_add(series, t, lanes.splat(coefficient / 2.0));
    }
    // The floor keeps the tail out of the denormals, which are slow.
    let exponent = lanes.max(lanes.splat(-64.0), lanes.mul(lanes.mul(x, x), lanes.splat(-LOG2_E / 2.0)));
    let tail = lanes.mul(lanes.mul(series, t), lanes.exp2(exponent));
    lanes.sub(lanes.max(lanes.splat(0.0), x), lanes.mul(size, tail))
}

/// `cap` × tanh(`x` ÷ `cap`), to within a millionth of the cap.
#[inline(always)]
pub(crate) fn soft_cap<L: Lanes>(lanes: L, cap: f32, x: L::Vector) -> L::Vector {
    let one = lanes.splat(1.0);
    let power = bounded_power(lanes, lanes.mul(x, lanes.splat(-2.0 * LOG2_E / cap)));
    lanes.mul(lanes.splat(cap), lanes.div(lanes.sub(one, power), lanes.add(one, power)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_follow_their_formulas_far_from_zero_and_keep_a_nan() {
        let lanes = Portable;
        let activate = |function, gate: f32, up: f32| {
            f64::from(lanes.to_line(activation(lanes, function, lanes.splat(gate), lanes.splat(up)))[0])
        };
        let cap = |x: f32| f64::from(lanes.to_line(soft_cap(lanes, 30.0, lanes.splat(x)))[0]);
        let clamped = Activation::Clamped { slope: 1.702, limit: 7.0 };
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        for input in (-4000..4000).map(|step| step as f32 * 0.01).chain([-1e6, 1e6]) {
            let x = f64::from(input);
            let y = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3));
            let cases = [
                (activate(Activation::Silu, input, 1.0), x * sigmoid(x)),
                (activate(Activation::Gelu, input, 1.0), x * (1.0 + y.tanh()) / 2.0),
                (
                    activate(clamped, input, -input),
                    x.min(7.0) * sigmoid(1.702 * x.min(7.0)) * (1.0 - x.clamp(-7.0, 7.0)),
                ),
                (cap(10.0 * input) / 30.0, (x / 3.0).tanh()),
                (activate(Activation::Sigmoid, input, 2.0), 2.0 * sigmoid(x)),
                (activate(Activation::Relu, input, input), x.max(0.0) * x),
                (f64::from(softplus(lanes, lanes.splat(input))[0]), x.max(0.0) + (-x.abs()).exp().ln_1p()),
                (f64::from(exact_gelu(lanes, lanes.splat(input))[0]), x * libm::erfc(-x / 2f64.sqrt()) / 2.0),
            ];
            for (index, (found, wanted)) in cases.into_iter().enumerate() {
                assert!(
                    (found - wanted).abs() < 1e-6 * wanted.abs().max(1.0),
                    "curve {index} of {x}: {found}"
                );
            }
        }
        for function in [Activation::Silu, Activation::Gelu, Activation::Sigmoid, Activation::Relu, clamped] {
            assert!(activate(function, f32::NAN, 1.0).is_nan() && activate(function, 1.0, f32::NAN).is_nan());
        }
        assert!(cap(f32::NAN).is_nan() && softplus(lanes, lanes.splat(f32::NAN))[0].is_nan());
        assert!(exact_gelu(lanes, lanes.splat(f32::NAN))[0].is_nan());
    }
}
