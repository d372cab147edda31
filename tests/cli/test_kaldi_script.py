import csv
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli import plan
from orchestrator.cli.kaldi_script import read_script_call
from orchestrator.cli.pasted import repair
from orchestrator.errors import KorchError
from orchestrator.objectives.nnet2.splicing import parse_splice_indexes
from orchestrator.options import Options, check_options, option_fields
from orchestrator.train.advice import Slots, advise, idle_share
from orchestrator.train.plan import Amounts, plan_for
from tests.workflow.in_process import OwnPool

SIX_DAYS = """--stage -10 --feat-type raw
--splice-indexes "layer0/-2:-1:0:1:2 layer1/-1:2 layer3/-3:3 layer4/-7:2"
--num-epochs 6 --num-hidden-layers 6 --num-jobs-initial 3 --num-jobs-final 18 --num-threads 1
--minibatch-size 512 --parallel-opts "-l gpu=1" --mix-up 10500
--initial-effective-lrate 0.0015 --final-effective-lrate 0.00015 --cmd run.pl --egs-dir ""
--pnorm-input-dim 3500 --pnorm-output-dim 350"""

# Every option of the script, with a value other than its default.
EVERY_OPTION = """cmd=utils/run.pl num_epochs=3 initial_effective_lrate=0.02 final_effective_lrate=0.002
bias_stddev=1 pnorm_input_dim=600 pnorm_output_dim=100 presoftmax_prior_scale_power=0.0 minibatch_size=64
samples_per_iter=9 num_jobs_initial=2 num_jobs_final=3 prior_subset_size=5 num_jobs_compute_prior=2
get_egs_stage=1 fix_nnet=true min_average=0.1 max_average=0.9 online_ivector_dir=iv remove_egs=false
max_models_combine=3 shuffle_buffer_size=9 add_layers_period=1 num_hidden_layers=4 stage=3 exit_stage=5
splice_indexes=layer0/0 io_opts=-tc randprune=1 alpha=2 update_period=2 num_samples_history=9
max_change_per_sample=0.1 precondition_rank_in=5 precondition_rank_out=5 mix_up=900 num_threads=2
parallel_opts=--mem combine_num_threads=1 combine_parallel_opts=--mem cleanup=false egs_dir=e/egs
lda_opts=--lda-dim=9 lda_dim=9 egs_opts=--frames-per-eg=4 transform_dir=t cmvn_opts=--norm-vars=true
feat_type=lda align_cmd=run.pl align_use_gpu=no realign_times=0.5 num_jobs_align=2 frames_per_eg=4"""


def call(line):
    return read_script_call([*shlex.split(line), "data", "lang", "ali", "exp"])


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_option_of_the_script_is_ignored_in_silence():
    refused = set()
    for name, value in (pair.split("=", 1) for pair in EVERY_OPTION.split()):
        flag = "--" + name.replace("_", "-")
        try:
            changed = call(f"{flag} {value}")
        except KorchError as error:
            assert flag in str(error)
            refused.add(name)
        else:
            assert changed.options != call("").options or any(flag in note for note in changed.notes), name
    assert refused == {"feat_type", "realign_times"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-epoch 3", "Did you mean num_epochs"),
        ("--cmd 'queue.pl -q gpu'", "Add --profile DIR"),
        ("--egs-opts '--delta-order 2'", "--delta-order in --egs-opts is not supported"),
        ("--cmd korch run", "in quotes if it has spaces"),
        ("--cmd \u201ckorch run", "curly quote in \u201ckorch is not closed"),
        ("--num-epochs --mix-up 900", "--num-epochs lacks its value"),
        ("--parallel-opts --mix-up 900", "expected the four directories"),
        ("--egs-dir", "expected the four directories"),
        ("--script sre", "it should be steps or sre10"),
        ("--script sre10 --cmvn-opts --norm-vars=true", "has no --cmvn-opts"),
        ("--splice-indexes 'layer0/0 layer3/-1:1'", "set num_hidden_layers=4"),
        ("--splice-indexes layer1/-1:1", "should begin with layer0"),
        ("--pnorm-input-dim 1000", "not a multiple of pnorm_output_dim=300"),
        ("--dropout 0.2", "no meaning with objective=ce"),
        ("--optimizer adam", "Set optimizer to natural or sgd"),
        ("--gpus two", "should be 0 or more"),
    ],
)
def test_faults_are_named_with_their_fix(line, message):
    with pytest.raises(KorchError, match=message):
        call(line)


def test_the_line_as_a_forum_shows_it_is_mended():
    line = SIX_DAYS.replace('"layer0', "\u201clayer0").replace(':2"', ":2\u201d").replace('"', "")
    pasted = call(line.replace("6 --num-hidden", "6\u00a0--num-hidden").replace("--mix", "\u2013mix"))
    assert pasted.command({}) == call(SIX_DAYS).command({}) and pasted.options == call(SIX_DAYS).options
    for mistake in ("curly", "no-break", "long dash", "-l gpu=1 lacks the quotes", "--egs-dir has no value"):
        assert mistake in pasted.notes[0]
    assert pasted.notes[1:] == call(SIX_DAYS).notes


@given(st.data())
def test_any_mix_of_such_mistakes_gives_the_words_that_were_meant(data):
    meant, line = [*shlex.split(SIX_DAYS), "data/train", "data/lang", "exp/ali", "exp/nnet"], ""
    for word in meant:
        forms = ["{}", "\u201c{}\u201d", "\u201d{}\u201d", "\u2018{}\u2019"]
        line += data.draw(st.sampled_from(forms)).format(word)
        line += data.draw(st.sampled_from([" ", "\u00a0", " \u00a0", "\u00a0 "]))
    assert repair(shlex.split(line))[0] == meant


def test_paths_keep_such_characters():
    Path("exp").mkdir()
    Path("my\u00a0data").mkdir()
    words = ["my\u00a0data", "Ann\u2019s", "exp/a\u2013b", "exp/my\u00a0model"]
    assert repair(words) == (words, [])


def test_the_sre10_recipes_command_is_told_of_its_flag():
    def told(line, data="data"):
        notes = read_script_call([*shlex.split(line), data, "lang", "ali", "exp"]).notes
        return next((note.partition("\n")[2] for note in notes if "--script sre10" in note), None)

    Path("ali").mkdir()
    Path("ali/cmvn_opts").write_text("--norm-vars=true")
    options = read_script_call(shlex.split(told(SIX_DAYS))[2:]).options
    assert (options.cmvn, options.norm_vars, options.presoftmax_prior_scale_power) == ("sliding", False, 0)
    assert told("", "data/train_hires_asr") and not told("")
    assert not any(told(f"{SIX_DAYS} --script {script}") for script in ("sre10", "steps"))
    Path("sid/nnet2").mkdir(parents=True)
    Path("sid/nnet2/train_multisplice_accel2.sh").touch()
    assert told("")


def test_nnet2s_options_are_refused_for_ctc():
    with pytest.raises(KorchError, match="mix_up=900 has no meaning with objective=ctc"):
        check_options({"mix_up": 900})


def test_a_config_file_and_the_alignments_settings_are_read():
    Path("ali").mkdir()
    Path("ali/cmvn_opts").write_text("--norm-means=false\n")
    Path("my.conf").write_text('# Mine\nnum_epochs=3 # few\nalpha=2\nsplice_indexes="layer0/0 layer1/-1:1"\n')
    options = call("--alpha 3 --config my.conf").options
    assert (options.num_epochs, options.alpha, options.cmvn) == (3, 3, "none")
    assert options.splice_indexes == "layer0/0 layer1/-1:1"
    Path("my.conf").write_text("num_epochs=$(nproc)\n")
    with pytest.raises(KorchError, match=r"my\.conf:1: korch does not run shell code"):
        call("--config my.conf")
    Path("ali/final.mat").touch()
    with pytest.raises(KorchError, match="which Kaldi would choose because of ali/final"):
        call("")


@given(st.text("layer0123/:- ", max_size=30), st.lists(st.sets(st.integers(-9, 9)), min_size=1, max_size=4))
def test_splice_indexes_are_parsed_or_refused(noise, offsets):
    with suppress(ValueError):
        assert 0 in parse_splice_indexes(f"layer{noise}")
    layers = {number: sorted(each | {0}) for number, each in enumerate(offsets)}
    text = "  ".join(f"layer{number}/{':'.join(map(str, each))}" for number, each in layers.items())
    assert parse_splice_indexes(text) == layers


def test_the_schedule_is_the_one_that_kaldi_ran(an4):
    def rows(name):
        return list(csv.DictReader((an4 / "exp/nnet2" / name).read_text().splitlines(), delimiter="\t"))

    inputs = {
        row["name"]: row["value"] for row in rows("schedule_inputs.tsv") if row["name"] in option_fields()
    }
    made = plan_for(Options(objective="ce", **inputs), Amounts(908, 242_000, 10_734))
    ours = [
        (
            row.jobs,
            pytest.approx(row.learning_rate, rel=1e-12),
            row.minibatch,
            row.merge,
            made.size(row.iteration)["layers"] > made.size(max(row.iteration - 1, 0))["layers"],
        )
        for row in made.schedule
    ]
    assert ours == [
        (
            int(row["jobs"]),
            float(row["learning_rate"]),
            int(row["minibatch"]),
            row["merge"],
            row["adds_layer"] == "1",
        )
        for row in rows("schedule.tsv")
    ]
    assert made.late == range(21, 26)


def test_the_six_day_command_adapts_to_a_small_corpus_and_keeps_kaldis_plan_for_a_large_one():
    options = call(SIX_DAYS).options
    large = plan_for(options, Amounts(1_800_000, 640_000_000))
    assert (large.pieces_per_epoch, len(large.schedule), large.shortfall) == (1608, 918, "")
    small = plan_for(options, Amounts(948, 252_734))
    *new_layers, mix_up = small.growth
    assert new_layers == [0, 2, 4, 6, 8, 10] and 12 < mix_up < small.late[0]
    assert "so that the network is whole" in small.describe()
    with pytest.raises(KorchError, match="lower num_jobs_final"):
        plan_for(options, Amounts(2, 30))


def test_the_six_day_commands_owner_gets_advice_that_works():
    typed, amounts = (
        call(f"{SIX_DAYS} --num-threads 2 --parallel-opts '-l gpu=2'"),
        Amounts(10**6, 640_000_000),
    )
    assert "moves training to the CPU" in typed.notes[1] and "each job would reserve 2" in typed.notes[2]
    steps, fewer = advise(typed.options, amounts, Slots(2, "GPU"))
    assert "4.5%" in steps.text and steps.changes == {"num_jobs_step": 2}
    assert fewer.changes == {"num_jobs_initial": 2, "num_jobs_final": 2, "num_epochs": 4}
    for advice in (steps, fewer):
        options = read_script_call(shlex.split(typed.command(advice.changes))[2:]).options
        assert idle_share(plan_for(options, amounts).schedule, 2) == 0 and options.mix_up == 10500
    assert advise(options, amounts, Slots(2, "GPU")) == []


def files_under(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_a_plan_of_an_nnet2_run_is_measured_on_a_slot_and_changes_nothing(kaldi_project, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = files_under(kaldi_project.directory)
    plan.main(["nnet2", *kaldi_project.arguments(cores=1)])
    output = capsys.readouterr().out
    assert "6 iterations of 2 to 3 jobs" in output and "measured on one CPU core in fp32" in output
    assert "checkpoints" in output and "for each slot" in output and "korch nnet2 --feat-type raw" in output
    assert files_under(kaldi_project.directory) == before


def test_a_plan_of_a_ctc_run_has_its_schedule_and_a_line_to_type(project, capsys, monkeypatch):
    monkeypatch.chdir(project.directory)
    monkeypatch.setattr("orchestrator.cli.forecast.open_pool", lambda *_: OwnPool())
    plan.main(["--resources", "gpu=2", *project.command()[1:]])
    output = capsys.readouterr().out
    assert "12 iterations of 2 to 4 jobs" in output and "2 GPUs" in output and "for the iterations" in output
    assert "snakemake --cores 2 --resources gpu=2 --config train=data/train" in output
    assert "num_jobs_step=2" in output and not project.exp.exists()


def test_a_plan_says_that_a_run_would_refuse_a_changed_option(finished, capsys, monkeypatch):
    monkeypatch.chdir(finished.directory)
    before = finished.snapshot()
    plan.main(["--no-measure", *finished.command()[1:]])
    assert "would stop" not in capsys.readouterr().out
    plan.main(["--no-measure", *finished.command(speeds="0.9,1")[1:]])
    output = capsys.readouterr().out
    assert "24 training utterances at 2 speeds" in output and "would stop, as exp/tiny holds" in output
    assert finished.snapshot() == before
