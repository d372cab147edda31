# How the WER falls as the digits recipe gets more speakers. From a checkout, or a folder of `korch init`:
#
#     snakemake --snakefile examples/learning_curve.smk --cores all
#
# `--config speakers=[5,10]` is this file's own key. Any other, such as `num_epochs=8`, goes to each experiment.
from orchestrator.workflow import RULES

SPEAKERS = config.get("speakers", [10, 20, 40])
DIGITS = "recipes/digits/data"


rule curve:
    """The test set's WER for each number of speakers."""
    input:
        expand("exp/speakers_{number}/decode_test/wer", number=SPEAKERS),
    output:
        report("exp/curve.txt", category="Learning curve"),
    log:
        "exp/log/curve.log",
    shell:
        "grep --with-filename WER {input} > {output} 2> {log}"


rule subset:
    """A data directory with the first few speakers."""
    input:
        f"{DIGITS}/train",
    output:
        directory("data/speakers_{number}"),
    log:
        "exp/log/subset_{number}.log",
    shell:
        """
        exec 2> {log}
        mkdir {output}
        cp {input}/wav.scp {output}
        ln -sr {input}/audio {output}
        head -n {wildcards.number} {input}/spk2utt > {output}/spk2utt
        for list in text utt2spk segments; do
            awk 'NR == FNR {{ for (i = 2; i <= NF; i++) kept[$i]; next }} $1 in kept' \
                {output}/spk2utt {input}/$list > {output}/$list
        done
        """


for number in SPEAKERS:
    name = f"speakers_{number}"
    prefix = f"{name}_"

    module:
        name: name
        snakefile: RULES
        config: {**config, "recipe": "digits", "train": f"data/{name}", "exp": f"exp/{name}"}

    use rule * from name as prefix*
