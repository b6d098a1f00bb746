"""The commands that read, check or question the games of a run folder, and those that import games into one."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgg_local.cli.arguments import RUN_FOLDER, Args, Argument, command, home_path, keys
from pgg_local.columns import ASK, COPIES, CURVE, FOLLOW, REWRITTEN, SWAP
from pgg_local.errors import UserError
from pgg_local.terminal import transcript_text

if TYPE_CHECKING:
    from pgg_local.workflows.probe import ProbeOptions

#: The most messages of one kind, such as mismatches, that a command prints.
MESSAGES_SHOWN = 10
_FOLDERS = Argument("dirs DIR", "run folders", type=home_path, nargs="+")
_NEW_FOLDER = Argument("--out DIR", "the run folder to write", type=home_path, required=True)
_PROBE_GAMES, _PROBE_LEVELS, _PROBE_SAMPLE = 20, 11, 100
_PROBE_TABLES = {kind: f"{kind}.csv" for kind in (SWAP, REWRITTEN, FOLLOW, COPIES)}
_PROBE_TABLES |= {CURVE: "player_types.csv", ASK: "questions.csv"}
_ROWS_SHOWN = 24


@command(
    _FOLDERS,
    Argument("--out DIR", "where to write (default: the run's folder; for several, ./comparison)", type=home_path),
    Argument("--drop-failed", "leave out imported games that hold a failed reply"),
    Argument("--smallest-effect POINTS", "the smallest effect of interest, to test for no effect (default: the run's)"),
    Argument("--keywords WORD", "what to count in the reasoning", nargs="+"),
    Argument("--drop-all-zero", "leave out games in which nobody ever contributes"),
    Argument("--estimator {adjusted,plain}", "(default: each run's own)"),
    Argument("--baseline DIR", "test each run against this one", type=home_path),
    Argument("--trend KEY", "draw the runs against a key such as game.multiplier, or `parameters`, and test the slope"),
)
def report(args: Args) -> None:
    """Rebuild the tables, figures and HTML page of one run, or compare several."""
    from pgg_local.workflows.report import report_on

    options = vars(args)
    page, findings = report_on(options.pop("dirs"), options.pop("out"), options.pop("baseline"), **options)
    print(*findings, page, sep="\n")


@command(_FOLDERS, Argument("--out FILE", "a .csv or .dta file", type=home_path, required=True))
def export(args: Args) -> None:
    """Write the decisions of runs as one flat table, with ids for each game, pair and player.

    examples:
      pgg-local export runs/my-run --out decisions.csv
      pgg-local export runs/* --out decisions.dta
    """
    from pgg_local.workflows.export import export

    print(f"{export(args.dirs, args.out):,} decisions are in {args.out}")


@command(
    RUN_FOLDER,
    Argument("--study NAME", "needed where an import has several"),
    Argument("--model NAME", "one that plays in the game, where an import's study has several lineups"),
    *(Argument(f"--{part} NAME", "needed where the run has several") for part in ("condition", "pairing", "wording")),
    Argument("--game INDEX", "from 0 (default: 0)", default=0),
    Argument("--seat INDEX", "from 0 (default: 0)", default=0),
    Argument("--round INDEX", "from 1 (default: the last played)"),
    Argument("--stage NAME", "such as punish (default: the last of the round)"),
    Argument("--json", "print a list of {role, content}, or of the moves"),
)
def transcript(args: Args) -> None:
    """Print the messages that one seat was sent for one round, or the moves of an imported game.

    example:
      pgg-local transcript runs/my-run --condition name --pairing NNNN --game 0 --seat 2 --round 5
      pgg-local transcript runs/paper --study 1 --model gpt-4o --condition name --pairing SC --game 3
    """
    from pgg_local.store.folder import ImportedFolder, open_folder
    from pgg_local.workflows.transcript import choose_game, imported_moves, transcript

    run = open_folder(args.dir)
    cell = {name: getattr(args, name) for name in ("condition", "pairing", "wording")}
    if isinstance(run, ImportedFolder):
        if args.stage:
            raise UserError("imported games have no prompts, so there is no stage to choose. Leave out --stage.")
        moves = imported_moves(run, args.game, args.seat, args.round, study=args.study, model=args.model, **cell)
        print(json.dumps(moves, indent=2) if args.json else transcript_text(list(map(_describe_move, moves))))
        return
    if args.study or args.model:
        raise UserError("--study and --model choose among imported games, and this run was played. Leave them out.")
    key = choose_game(run, args.game, **cell)
    messages = transcript(run, key, args.seat, args.round, args.stage)
    print(json.dumps([message._asdict() for message in messages], indent=2) if args.json else transcript_text(messages))


def _describe_move(move: dict[str, Any]) -> tuple[str, str]:
    text = f"Gave {move['contribution']}{' (a failed reply)' if move.get('failed') else ''}."
    text += f" By seat: {', '.join(map(str, move['contributions']))}."
    if "punishment_sent" in move:
        text += f" Sent {move['punishment_sent']} punishment points and received {move['punishment_received']}."
    text += f" Gained {move['gain']:g}, for a total of {move['total']:g}."
    return f"round {move['round']}", "\n".join(filter(None, [move.get("reasoning"), text]))


@command(RUN_FOLDER)
def replay(args: Args) -> int:
    """Derive every prompt, payoff and move again from the journal, with no model. A mismatch gives exit status 1."""
    from pgg_local.workflows.replay import replay

    checked = replay(args.dir)
    for note in checked.notes[:MESSAGES_SHOWN]:
        print(f"note: {note}")
    for mismatch in checked.mismatches[:MESSAGES_SHOWN]:
        print(f"mismatch: {mismatch}.")
    count = len(checked.mismatches)
    verdict = {0: "no mismatch", 1: "1 mismatch"}.get(count, f"{count:,} mismatches")
    print(f"Replayed {checked.decisions:,} decisions in {checked.games:,} games: {verdict}.")
    return 1 if count else 0


@command(RUN_FOLDER, Argument("--out DIR", "a new folder", required=True), keys("what to change, as in engine=vllm"))
def rerun(args: Args) -> None:
    """Play a run's stored config again, at its stored revisions, and say how closely the two agree.

    examples:
      pgg-local rerun runs/my-run --out runs/again
      pgg-local rerun runs/my-run --out runs/on-vllm engine=vllm games=5
    """
    from pgg_local.workflows.rerun import rerun

    agreement = rerun(args.dir, args.out, args.keys)
    if not agreement.moves:
        print(f"The two runs have no round in common.\nThe new run is in {args.out}")
        return
    if agreement.models_only:
        print("Scripted seats are left out.")
    print(f"Moves that agree: {_share(agreement.same_moves, agreement.moves)}.")
    print(f"Games that agree in every move: {_share(agreement.same_games, agreement.games)}.")
    if agreement.unmatched:
        print(f"Games of the first run that were not played again: {agreement.unmatched:,}.")
    if agreement.reasonings:
        share = _share(agreement.same_reasonings, agreement.reasonings)
        print(f"Reasoning that agrees, after the same history: {share}.")
    if agreement.distributions:
        mean_distance = agreement.total_distance / agreement.distributions
        print(
            f"Distributions after the same history: {agreement.distributions:,}. The largest gap in a probability is "
            f"{agreement.largest_gap:.2g}, and the mean total variation {mean_distance:.2g}."
        )
    else:
        print("Distributions: no decision has one in both runs after the same history.")
    print(f"The new run is in {args.out}")


def _share(same: int, of: int) -> str:
    # Rounded down, so that 100% means all.
    return f"{same:,} of {of:,} ({1000 * same // of / 10:g}%)"


@command(
    Argument("dir DIR", "a run with reasoning, or an import"),
    keys("the judge, as in model=phi4 engine=vllm (default: the run's own model, without steering)"),
    Argument("--games N", "only the first N games of each cell"),
    Argument("--prompt FILE", "your own prompt, like conf/judge.yaml"),
)
def judge(args: Args) -> None:
    """Have a model score each reasoning text from 0 (defecting) to 1 (cooperative), with all names masked.

    Run it again to resume. The scores go to judgements.parquet, beside those of other judges, and into the report.
    """
    from pgg_local.workflows import judge, report

    judge.judge_run(args.dir, args.keys, args.games, args.prompt)
    report.refresh_report(args.dir)
    print(f"judgements.parquet and report.html are in {args.dir}")


@command(
    Argument("dir DIR", "a run with control names, such as a screen"),
    keys("where and how the run's model runs, as in model.dtype=float32"),
    Argument("--games N", "use round 1 of the first N games of each cell (default: one for each order of the words)"),
    Argument("--save-activations", "keep every prompt's, under activations/"),
)
def trace(args: Args) -> None:
    """Find the blocks in which the model's own name acts, and test whether one direction carries its effect.

    It needs a run with other real names and two wordings or more, such as +study=screen. Run it again to resume.
    It writes trace.csv, direction.safetensors and steering.csv, and adds them to the report.
    """
    from pgg_local.reporting.trace import TITLE
    from pgg_local.workflows import report, trace

    trace.trace_run(args.dir, args.keys, args.games, args.save_activations)
    for finding in report.refresh_report(args.dir):
        if finding.startswith(TITLE):
            print(finding)
    print(f"trace.csv, direction.safetensors, steering.csv and report.html are in {args.dir}")


@command(
    Argument("dir DIR", "a played run, or imported human games"),
    keys("where and how the run's models run, as in engine=vllm or model.url=URL"),
    Argument("--games N", f"the first N games of each cell (default: {_PROBE_GAMES}), or N human games at random"),
    Argument("--levels N", "amounts on the response curve and to follow (default: %(default)s)", default=_PROBE_LEVELS),
    Argument("--sample N", "each model's decisions for the format probe (default: %(default)s)", default=_PROBE_SAMPLE),
    Argument("--only NAMES", "the probes to put, with commas (default: all; see --dry-run)"),
    Argument("--ask FILE", "put your own questions instead, written like conf/questions.yaml"),
    Argument("--dry-run", "print what each probe would cost, and ask nothing"),
)
def probe(args: Args) -> None:
    """Ask the stored games what no sampled log can answer, or put your own questions after their histories.

    Run it again to resume, or after the run has grown. The answers go to probes.parquet and into the report.
    On imported human games, it scores the model that model= names at every decision that a person faced.

    examples:
      pgg-local probe runs/my-run --dry-run
      pgg-local probe runs/my-run --only label_swap,follow
      pgg-local probe runs/my-run --ask questions.yaml
    """
    from pgg_local.store.folder import open_human_games
    from pgg_local.workflows.humans.seats import probe_humans
    from pgg_local.workflows.probe import Probing
    from pgg_local.workflows.report import refresh_report

    people, options = open_human_games(args.dir), probe_options(args)
    if people and args.dry_run:
        raise UserError("--dry-run is for played runs. Use --games N to ask less of human games.")
    if people:
        probe_humans(people, args.keys, args.games)
    elif args.dry_run:
        probing = Probing(args.dir, args.keys, options)
        print(*map(transcript_text, probing.examples()), probing.costs(count_tokens=True), sep="\n\n")
        return
    else:
        Probing(args.dir, args.keys, options).run()
    print(*refresh_report(args.dir), sep="\n")
    _print_estimates(args.dir, options.kinds())
    print(f"\nprobes.parquet and report.html are in {args.dir}")


def _print_estimates(folder: Path, kinds: set[str]) -> None:
    """The report's tables for those probes that give no finding, with the wordings combined."""
    import pandas as pd

    from pgg_local.analysis.games import ALL

    for kind, name in _PROBE_TABLES.items():
        if kind in kinds and (folder / name).exists():
            rows = pd.read_csv(folder / name).drop(columns="run")
            if "wording" in rows and (rows["wording"] == ALL).any():
                rows = rows[rows["wording"] == ALL]
            table = rows.round(2).to_string(index=False, max_rows=_ROWS_SHOWN, na_rep="", float_format="{:g}".format)
            print(f"\n{name}\n{table}")


def probe_options(args: Args) -> "ProbeOptions":
    """The flags of `probe`, once they and any file of questions are known to suit the folder."""
    from pgg_local.store.folder import RunFolder, open_human_games
    from pgg_local.workflows.probe import ProbeOptions

    options = ProbeOptions(args.games or _PROBE_GAMES, args.levels, args.sample, args.only, args.ask)
    if open_human_games(args.dir):
        if options != ProbeOptions(options.games, _PROBE_LEVELS, _PROBE_SAMPLE):
            raise UserError("--levels, --sample, --only and --ask have no effect on human games. Use --games N.")
    elif args.ask or args.only is not None:
        options.questionnaires(RunFolder.open(args.dir).prompts)
    return options


@command(
    Argument("src SRC", "a clone of github.com/long-olivia/collective-defective", type=home_path),
    _NEW_FOLDER,
    Argument("--skip-damaged", "name damaged files and import the rest"),
)
def import_paper(args: Args) -> None:
    """Read a clone of the paper's repository into a run folder, and report on it."""
    from pgg_local.workflows import paper, report

    record = paper.import_paper(args.src, args.out, args.skip_damaged)
    report.write_report([args.out], args.out)
    print("Imported {games:,} games: {decisions:,} decisions, {failed:,} of them visibly failed.".format(**record))
    print(args.out / "report.html")


@command(
    Argument("file FILE", "a table, as text, .xlsx or .dta", type=home_path),
    _NEW_FOLDER,
    Argument("--column ROLE=NAME", "a column's name, as in round=Runde, or `round=` to read none", action="append"),
    Argument("--sheet NAME", "the sheet to read, where a workbook has games in several"),
    Argument("--endowment N", "points a round (default: 20)"),
    Argument("--multiplier NUMBER", "what the pool is multiplied by (default: 1.6)"),
    Argument("--most N", "the most punishment points on one target (default: 10)", dest="punish.most"),
    Argument("--cost POINTS", "what a point costs its sender (default: 1)", dest="punish.cost"),
    Argument("--impact POINTS", "what a point takes from its target (default: 3)", dest="punish.impact"),
    Argument("--uncapped", "punishment could take more than its target gained in the round"),
    Argument("--feedback {individual,pool}", "what players saw in games without punishment (default: individual)"),
)
def import_humans(args: Args) -> None:
    """Read games that people played into a run folder, and report on them.

    FILE is HerrmannThoeniGaechterDATA.csv from doi:10.5061/dryad.87301, figae_beliefs&contributions.dta from
    doi:10.1257/aer.100.1.541, oTree's per-app export, or a table of your own with the columns group, round, player and
    contribution. Its groups may change between rounds. It may also have session, city, belief, target, punishment,
    id_in_group, endowment, multiplier, mpcr and payoff. The options give the rules that the file does not.
    """
    from pgg_local.workflows.humans.importer import import_humans
    from pgg_local.workflows.report import refresh_report

    names = {}
    for role, equals, name in (column.partition("=") for column in args.column or ()):
        if not equals:
            raise UserError(f"--column {role} is not of the form round=Period.")
        names[role.strip().lower()] = name
    given = vars(args) | {"punish.capped": False if args.uncapped else None}
    rules = ("endowment", "multiplier", "punish.most", "punish.cost", "punish.impact", "punish.capped", "feedback")
    stated = {key: given[key] for key in rules if given[key] is not None}
    source = import_humans(args.file, args.out, stated, names, args.sheet)
    print("\n".join(source["notes"]))
    refresh_report(args.out)
    kinds = " and ".join(f"{study['games']:,} {name.replace('_', ' ')}" for name, study in source["studies"].items())
    print(f"Imported {source['decisions']:,} contributions. Games: {kinds}.\n{args.out / 'report.html'}")
