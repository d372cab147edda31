"""Configs for nnet3-init, and egs with any context, made from AN4 by Kaldi's programs alone."""

import subprocess

IVECTOR = "ReplaceIndex(ivector, t, 0)"
NUM_PDFS = 240


class Config:
    def __init__(self, self_repair=1e-5):
        self.lines = ["input-node name=ivector dim=16", "input-node name=input dim=40"]
        self.last, self.dim, self._self_repair = "input", 40, self_repair

    def add(self, name, kind, options="", *, source=None, dim=None):
        """With `dim`, the component changes the dimension."""
        sizes = f"input-dim={self.dim} output-dim={dim}" if dim else f"dim={self.dim}"
        if kind in ("Permute", "TimeHeightConvolution", "RestrictedAttention", "FixedAffine"):
            sizes = ""
        self.lines += [
            f"component name={name} type={kind}Component {sizes} {options}",
            f"component-node name={name} component={name} input={source or self.last}",
        ]
        self.last, self.dim = name, dim or self.dim

    def trained(self, name, kind, dim, options="", source=None, l2=0.03, max_change=0.75):
        self.add(name, kind, f"l2-regularize={l2} max-change={max_change} {options}", source=source, dim=dim)

    def relu_and_norm(self, name, options=""):
        self.add(f"{name}.relu", "RectifiedLinear", f"self-repair-scale={self._self_repair} {options}")
        self.add(f"{name}.batchnorm", "BatchNorm", options)

    def spec_augment(self):
        self.add("freq-mask", "GeneralDropout", "specaugment-max-proportion=0.5")
        self.add("time-mask", "SpecAugmentTimeMask", "zeroed-proportion=0.2 time-mask-max-frames=20")

    def tdnnf(self, name, bottleneck, stride, dropout=None):
        bypass, dim = self.last, self.dim
        before, after = (f"-{stride},0", f"0,{stride}") if stride else ("0", "0")
        constrained = f"time-offsets={before} use-bias=false orthonormal-constraint=-1"
        self.trained(f"{name}.linear", "Tdnn", bottleneck, constrained)
        self.trained(f"{name}.affine", "Tdnn", dim, f"time-offsets={after}")
        self.relu_and_norm(name)
        if dropout is not None:
            self.add(f"{name}.dropout", "GeneralDropout", f"dropout-proportion={dropout} continuous=true")
        self.add(f"{name}.noop", "NoOp", source=f"Sum(Scale(0.66, {bypass}), {self.last})")

    def convolution(self, name, filters, heights, subsampling=1):
        sizes = f"num-filters-in={self.dim // heights[0]} num-filters-out={filters} height-in={heights[0]}"
        shape = f"height-out={heights[1]} height-subsample-out={subsampling}"
        offsets = "height-offsets=-1,0,1 time-offsets=-1,0,1 learning-rate-factor=0.333"
        self.trained(name, "TimeHeightConvolution", filters * heights[1], f"{sizes} {shape} {offsets}")
        self.relu_and_norm(name, f"block-dim={filters}")

    def outputs(self, small, big, stddev=0):
        self.trained("prefinal-l", "Linear", small, "orthonormal-constraint=-1")
        for name, factor in (("output", 1), ("output-xent", 5)):
            self.trained(f"pre{name}.affine", "NaturalGradientAffine", big, source="prefinal-l")
            self.relu_and_norm(f"pre{name}")
            self.trained(f"pre{name}.linear", "Linear", small, "orthonormal-constraint=-1")
            self.add(f"pre{name}.batchnorm2", "BatchNorm")
            options = f"param-stddev={stddev} bias-stddev=0 learning-rate-factor={factor}"
            self.trained(
                f"{name}.affine", "NaturalGradientAffine", NUM_PDFS, options, l2=0.015, max_change=1.5
            )
            if factor > 1:
                self.add(f"{name}.log-softmax", "LogSoftmax")
            self.lines.append(f"output-node name={name} input={self.last}")
            self.dim = small
        return "\n".join([*self.lines, ""])


def tdnnf(idct, dim=768, bottleneck=96, strides=(1, 1, 1, 0, *[3] * 8), *, random=True, stddev=0):
    """By default, the layers of Mini LibriSpeech's tdnn1k."""
    config = Config(1e-5 if random else 0)
    config.add("idct", "FixedAffine", f"matrix={idct}")
    config.add("batchnorm0", "BatchNorm")
    if random:
        config.spec_augment()
    x = config.last
    config.lines.append(f"dim-range-node name=copy input-node={x} dim-offset=0 dim=40")
    config.dim = 120
    slope, bend = f"Sum(Offset(Scale(-1, copy), -1), Offset({x}, 1))", f"Sum(Offset({x}, 2), Scale(-2, copy))"
    config.add("deltas", "NoOp", source=f"Append({x}, {slope}, Sum(Offset({x}, -2), {bend}))")
    config.add("delta", "BatchNorm")
    config.dim += 16
    config.trained("tdnn1", "NaturalGradientAffine", dim, source=f"Append(delta, Scale(0.4, {IVECTOR}))")
    config.relu_and_norm("tdnn1")
    for number, stride in enumerate(strides, 2):
        config.tdnnf(f"tdnnf{number}", bottleneck, stride)
    return config.outputs(2 * bottleneck, dim, stddev)


def cnn_tdnn(*, random=True):
    """Small, with each kind of layer that run_cnn_tdnn_1d.sh has, and 9 frames of context at most."""
    config = Config(1e-5 if random else 0)
    config.add("batchnorm0", "BatchNorm")
    config.dim = 16
    config.trained("ivector-linear", "Linear", 40, source=IVECTOR)
    config.add("ivector-batchnorm", "BatchNorm", "target-rms=0.025")
    columns = ",".join(str(height + 40 * kind) for height in range(40) for kind in (0, 1))
    config.add(
        "combine", "Permute", f"column-map={columns}", source="Append(batchnorm0, ivector-batchnorm)", dim=80
    )
    config.convolution("cnn1", 6, (40, 40))
    config.convolution("cnn2", 8, (40, 20), 2)
    config.convolution("cnn3", 4, (20, 7), 3)
    config.trained("attention.affine", "NaturalGradientAffine", 2 * (2 * 5 + 6 + 4))
    heads = "num-heads=2 key-dim=5 value-dim=6 num-left-inputs=2 num-right-inputs=1 time-stride=1"
    config.add("attention", "RestrictedAttention", heads, dim=2 * (6 + 4))
    config.relu_and_norm("attention")
    config.tdnnf("tdnnf", 8, 3, 0.2 if random else 0)
    return config.outputs(12, 24, 0.1)


def run(line, directory, environment):
    command = ["bash", "-e", "-o", "pipefail", "-c", line]
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def make_egs(shared, output, environment, context, widths="140,100,60", constrained=False):
    """All of the training data, in one archive."""
    an4, chain = shared / "kaldi-an4", shared / "kaldi-chain-an4"
    tdnn = chain / "exp/chain/tdnn"
    features = f"ark:cd {an4} && copy-feats scp:data/train_hires/feats.scp ark:- |"
    line = f"""gunzip -c exp/chain/tri3_lats/lat.[12].gz |
        lattice-align-phones --replace-output-symbols=true {an4}/exp/tri3_ali/final.mdl ark:- ark:- |
        chain-get-supervision --lattice-input=true --frame-subsampling-factor=3 --left-tolerance=5 \
          --right-tolerance=5 --convert-to-pdfs={str(constrained).lower()} \
          {tdnn}/tree {tdnn}/0.trans_mdl ark:- ark:- |
        nnet3-chain-get-egs --online-ivectors=scp:exp/nnet3/ivectors_train/ivector_online.scp \
          --online-ivector-period=10 --left-context={context} --right-context={context} \
          --num-frames={widths} --frame-subsampling-factor=3 \
          {"" if constrained else f"--transition-model={tdnn}/0.trans_mdl"} \
          {tdnn}/normalization.fst "{features}" ark,s,cs:- ark:{output}"""
    run(line, chain, environment)
