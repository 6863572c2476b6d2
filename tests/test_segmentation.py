"""The segmentation task's parts, on simulated shapes and a tiny SAM with random weights."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from pycocotools.coco import COCO
from torch.nn import functional

from assets.params import read_params
from daer_core.data.dataset import index_crops
from daer_core.errors import DaerError
from daer_core.evidence import Evidence, Lesson
from daer_core.methods.counterfactual import Counterfactual
from daer_core.task.method import fit_method, score_without_labels
from daer_core.tasks.segmentation import masks
from daer_core.tasks.segmentation.params import PROBE_COUNT, SamParams
from daer_core.tasks.segmentation.sam import Sam
from daer_core.tasks.segmentation.task import SegmentationTask
from daer_core.tasks.segmentation.token_regression import TokenRegression
from tests import shapes
from tests.crowd_files import (
    build_annotation,
    build_click_result,
    build_exported_task,
    build_mturk_csv,
    convert_to_json_min,
)
from tests.test_task_contract import create_source

SIZE = (64, 48)


@pytest.fixture
def study(tmp_path):
    shapes.write_study(tmp_path, 4)
    return tmp_path


def load_dataset(root):
    return SegmentationTask().load_dataset(create_source(root / "coco"))


def load_clicks(root, content, name="clicks.csv"):
    (root / "crowd").mkdir()
    (root / "crowd" / name).write_text(content)
    questions = load_dataset(root).questions
    seeds = SegmentationTask().load_study_seeds(
        create_source(root / "crowd"), questions, root / "coco"
    )
    return seeds.seeds.merge(questions[["question", "annotation_id"]])


def edit_instances(root, edit):
    content = json.loads((root / "coco/instances.json").read_text())
    edit(content)
    (root / "coco/instances.json").write_text(json.dumps(content))


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def pack_mask(mask):
    return masks.pack_masks(torch.tensor(mask)[None].float() - 0.5, mask.shape[::-1])[0]


def test_all_three_mask_forms_are_read_and_crowd_regions_are_counted(study):
    dataset, coco = load_dataset(study), COCO(study / "coco/instances.json")
    assert dataset.counts == {"objects read": 7, "dropped: crowd region": 1, "dropped: no mask": 0}
    assert dataset.questions["instance"].tolist() == ["", "", "", "", "504", "505"]
    for row in dataset.questions.itertuples():
        expected = coco.annToMask(coco.anns[int(row.annotation_id)]).astype(bool)
        assert (masks.decode_mask(row.label, SIZE) == expected).all()
        outside = np.argwhere(~np.pad(expected, 1)) - 1
        depths = {
            (x, y): np.square(outside - (y, x)).sum(1).min() for y, x in np.argwhere(expected)
        }
        assert depths[row.gold_x, row.gold_y] == max(depths.values())


def test_a_file_as_labelling_tools_export_it_gives_the_same_questions(study):
    expected = load_dataset(study).questions["question"].tolist()

    def imitate_tools(content):
        content["categories"].insert(0, {"id": 0, "name": "square", "supercategory": "none"})
        content["images"].append({"id": 1, "file_name": "absent.png", "width": 9, "height": 9})
        content["annotations"][0] |= {"image_id": "10", "iscrowd": None}
        content["annotations"][0]["segmentation"].append([1, 1, 40, 40])
        box_only = {"id": 1, "image_id": 10, "category_id": 7, "segmentation": []}
        content["annotations"].append(box_only)

    edit_instances(study, imitate_tools)
    file = (study / "coco/instances.json").rename(study / "coco/images/_annotations.coco.json")
    file.write_text(file.read_text(), encoding="utf-8-sig")
    (study / "coco/notes.json").write_text("[]")
    dataset = load_dataset(study)
    assert dataset.questions["question"].tolist() == expected
    assert dataset.counts["dropped: no mask"] == 1
    assert [category["id"] for category in dataset.metadata["categories"]] == [3, 7, 8]


@pytest.mark.parametrize(
    ("section", "index", "change", "message"),
    [
        ("images", 0, {"width": 48, "height": 64}, "annotation 500: .* displayed at 64 x 48"),
        ("images", 0, {"file_name": "absent.png"}, "'absent.png' is not under"),
        ("images", 1, {"id": 10}, "two of the `images` have the id 10"),
        ("categories", 0, {"name": "Square"}, "categories 3 and 7 are both named"),
        ("annotations", 0, {"category_id": 99}, "category_id 99 is not listed"),
        ("annotations", 0, {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "odd number"),
        ("annotations", 0, {"segmentation": "none"}, "annotations.0.segmentation"),
        ("annotations", 0, {"segmentation": {"size": [64, 48], "counts": [3072]}}, "`size`"),
        ("annotations", 0, {"segmentation": {"size": [48, 64], "counts": [5, 5]}}, "add up to 10"),
        ("annotations", 0, {"segmentation": {"size": [48, 64], "counts": "55"}}, "add up to less"),
        ("annotations", 5, {"id": 504}, "two annotations of 3.png have the id 504"),
    ],
)
def test_an_invalid_coco_file_is_refused_with_its_cause(study, section, index, change, message):
    edit_instances(study, lambda content: content[section][index].update(change))
    with pytest.raises(DaerError, match=message):
        load_dataset(study)


def test_two_instances_files_are_refused(study):
    (study / "coco/instances_2.json").write_bytes((study / "coco/instances.json").read_bytes())
    with pytest.raises(DaerError, match="expected one COCO instances file"):
        load_dataset(study)


def test_study_clicks_find_their_object_by_id_or_by_the_nearest_mask(study):
    gold = load_dataset(study).questions.set_index("annotation_id").loc["505"]
    rows = ["0.png,Square,,1,1", "0.png,square,501.0,2,2", "3.png,square,504,3,3"]
    rows += [f"3.png,square,,{gold['gold_x']},{gold['gold_y']}", "0.png,hexagon,,4,4"]
    seeds = load_clicks(study, "\n".join(["photo,object,instance,x,y", *rows]))
    assert seeds["annotation_id"].tolist() == ["501", "501", "504", "505"]
    assert (seeds["seed"] - PROBE_COUNT).tolist() == [0, 1, 0, 0]
    assert seeds["paired"].tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3.png,square,2,1,1", "row 2: instance '2' is not the `id` of a COCO annotation"),
        ("3.png,sqare,,1,1", "row 2: object 'sqare' is not a category of the COCO file"),
    ],
)
def test_a_study_click_on_an_unknown_object_is_refused(study, row, message):
    with pytest.raises(DaerError, match=message):
        load_clicks(study, f"photo,object,instance,x,y\n{row}\n")


@pytest.mark.parametrize("tool", ["mturk", "label studio", "json-min", "labels"])
def test_study_clicks_come_in_each_tools_format(study, tool):
    data = {"image": "https://example.org/3.png", "object": "square", "instance": 505}
    click, expected_id = build_click_result(32, 12, (128, 96)), "505"
    if tool == "labels":
        data, expected_id = {"image": "/data/local-files/?d=coco/images/0.png"}, "500"
        click["value"]["keypointlabels"] = ["triangle"]
    tasks = [build_exported_task(data, build_annotation(1, click), build_annotation(2))]
    if tool == "mturk":
        content = build_mturk_csv([{"inputs": data, "clicks": [(32, 12)], "size": (128, 96)}])
    else:
        content = json.dumps(convert_to_json_min(tasks) if tool == "json-min" else tasks)
    seeds = load_clicks(study, content, "clicks.csv" if tool == "mturk" else "clicks.json")
    assert seeds[["annotation_id", "x", "y"]].to_numpy().tolist() == [[expected_id, 16, 6]]


@pytest.mark.parametrize("radius", [0.02, 0.1, 0.6])
def test_a_packed_mask_keeps_the_outline_of_its_logits(radius):
    cells = (torch.arange(128) + 0.5) / 128
    logits = radius - torch.hypot(cells - 0.3, cells[:, None] - 0.55)
    expected = functional.interpolate(logits[None, None], (600, 900), mode="bilinear")[0, 0] > 0
    packed = masks.pack_masks(torch.stack([logits, logits - 1]), (900, 600))
    assert packed.shape == (2, 2072)
    assert compute_iou(masks.unpack_mask(packed[0]), expected.numpy()) > 0.98
    assert compute_iou(masks.rasterize_masks(packed, 128)[0], logits > 0) > 0.9
    assert not masks.unpack_mask(packed[1]).any()


def test_the_loss_and_the_pixel_vote_match_a_worked_example():
    bars = np.zeros((3, 10, 20), bool)
    for bar, (start, end) in zip(bars, [(0, 8), (4, 12), (6, 20)], strict=True):
        bar[:, start:end] = True
    packed, task = torch.stack([pack_mask(bar) for bar in bars]), SegmentationTask()
    labels = pd.DataFrame({"label": [masks.encode_mask(bars[0])]})
    loss = task.evaluate_predictions(packed[None], labels)
    assert loss[0].tolist() == pytest.approx([0, 100 * 8 / 12, 100 * 18 / 20])
    response = {"prediction": packed[None], "predicted_iou": -torch.tensor([[0.5, 0.6, 0.9]])}
    rivals = task.aggregate_answers(Evidence(labels, {}, {}, response), torch.tensor([[0, 1, 2]]))
    assert (masks.unpack_mask(rivals["pixel_vote"][0]) == bars[1]).all()
    assert (masks.unpack_mask(rivals["best_predicted_iou"][0]) == bars[2]).all()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("rule", ["largest", "predicted_iou"])
def test_sam_agrees_with_the_plain_use_of_transformers(tmp_path, version, rule):
    shapes.save_tiny_sam(tmp_path, version)
    sam = Sam(SamParams(checkpoint=str(tmp_path), size=64, mask_rule=rule))
    photo, pixels = shapes.draw_photo(np.random.default_rng(0), 0, SIZE)[0], [[9, 30], [50, 11]]
    outputs = sam.decode(sam.encode(photo), (torch.tensor(pixels) + 0.5) / torch.tensor(SIZE))

    if version == 1:
        network = transformers.SamModel.from_pretrained(tmp_path)
        processor = transformers.SamProcessor(sam.processor)
    else:
        network = transformers.Sam2Model.from_pretrained(tmp_path)
        processor = transformers.Sam2Processor(sam.processor)
    inputs = processor(photo, input_points=[[[pixel] for pixel in pixels]], return_tensors="pt")
    tokens = []
    network.mask_decoder.iou_prediction_head.register_forward_pre_hook(
        lambda module, arguments: tokens.append(arguments[0].flatten(end_dim=-2))
    )
    with torch.no_grad():
        plain = network(inputs["pixel_values"], inputs["input_points"].float())
    sizes = [inputs[name] for name in ("original_sizes", "reshaped_input_sizes") if name in inputs]
    [expected] = processor.post_process_masks(plain.pred_masks, *sizes)
    chosen = (expected.sum((2, 3)) if rule == "largest" else plain.iou_scores[0]).argmax(1)
    for row, index in enumerate(chosen):
        mask = masks.unpack_mask(outputs["prediction"][row])
        assert (mask == expected[row, index].numpy()).mean() > 0.93
        iou = float(plain.iou_scores[0, row, index])
        assert float(outputs["statistics"][row, 0]) == pytest.approx(iou, abs=0.03)
    torch.testing.assert_close(outputs["tokens"][:, :32].float(), tokens[0], atol=0.15, rtol=0)


def test_a_directory_that_is_no_sam_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(DaerError, match=r"features.checkpoint .* model_type 'bert'"):
        Sam(SamParams(checkpoint=str(tmp_path), size=64, mask_rule="largest"))


def test_a_users_own_task_may_still_be_named_segmentation(tmp_path):
    (tmp_path / "params.yaml").write_text("preset: cpu\ntasks: {segmentation: {file: mine.py}}")
    assert read_params(tmp_path / "params.yaml").scopes["segmentation"].params.file == "mine.py"
    (tmp_path / "params.yaml").write_text("preset: cpu")
    assert list(read_params(tmp_path / "params.yaml").scopes) == ["viewpoint", "scene"]


class ColourSelector:
    """Stands in for a trained SAM: the mask is the pixels with about the clicked one's colour."""

    def __init__(self, params):
        pass

    def encode(self, photo):
        return {"pixels": torch.tensor(np.asarray(photo))}

    def decode(self, encoding, clicks):
        pixels = encoding["pixels"].float()
        x, y = (clicks * torch.tensor(SIZE)).long().T
        logits = 30 - (pixels - pixels[y, x][:, None, None]).norm(dim=3)
        return {
            "prediction": masks.pack_masks(logits.sign(), SIZE),
            "statistics": torch.ones(len(clicks), 6),
            "tokens": pixels[y, x].half(),
        }


@pytest.fixture(scope="module")
def selector_lesson(tmp_path_factory):
    root = tmp_path_factory.mktemp("selector")
    shapes.write_study(root, 40)
    params = shapes.TINY_PARAMS | {"belief": {"training": {"epochs": 40}}}
    (root / "params.yaml").write_text(
        yaml.dump({"preset": "cpu", "tasks": {"segmentation": params}})
    )
    task = SegmentationTask().bind(read_params(root / "params.yaml").scopes["segmentation"].params)
    source = create_source(root / "coco")
    dataset = task.load_dataset(source)
    questions, views = index_crops(dataset.questions, source)
    seeds = task.load_study_seeds(create_source(root / "coco-clicks"), questions, source.root).seeds
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("daer_core.tasks.segmentation.model.Sam", ColourSelector)
        features = task.extract_features(views, source.root)
    features |= task.extract_closer_features(views, source.root)
    evidence = Evidence(questions, features, dataset.metadata)
    response = task.compute_response(task.load_model({}), evidence, seeds)
    return task, Lesson(replace(evidence, response=response.outputs), response.loss, seeds)


def test_clicks_on_the_background_are_rejected_first_and_repaired(selector_lesson):
    task, lesson = selector_lesson
    folds = lesson.questions["fold"]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = task.create_gold_prior().fit(lesson.take(folds > 1))
    method, scored = Counterfactual(task, {1: weights}), lesson.take(folds < 2)
    errors = scored.get_seed_errors()
    is_harmful = errors > 50
    assert 3 < is_harmful.sum() < len(errors) / 3
    baseline = TokenRegression()
    fit_method(baseline, lesson.take(folds > 1))
    for scores in (score_without_labels(each, scored) for each in (method, baseline)):
        assert np.median(scores[is_harmful]) > np.quantile(scores[~is_harmful], 0.9)

    rows, given = scored.evidence.rows_of(scored.seeds), torch.tensor(scored.seeds["seed"].tolist())
    priors = method.predict_priors(scored.evidence.take(rows).drop_labels())
    [decision] = method.decide(priors, given[:, None], [given[:, None] >= 0], [True])
    assert scored.loss[rows, decision.seed].mean() < 0.8 * scored.loss[rows, given].mean()


def test_a_clicks_score_depends_on_neither_other_clicks_nor_the_true_mask(selector_lesson):
    task, lesson = selector_lesson
    method = Counterfactual(task, {0: task.create_gold_prior().fit(lesson)})
    lesson = lesson.take(range(6))
    last = lesson.seeds.drop_duplicates("question", keep="last")
    expected = method.score(lesson.evidence, last)

    unlabeled = lesson.evidence.drop_labels()
    unlabeled = replace(unlabeled, questions=unlabeled.questions.assign(label=None))
    alone = last.assign(seed=PROBE_COUNT)
    response = task.compute_response(task.load_model({}), unlabeled, alone)
    assert response.loss.isnan().all()
    scores = method.score(replace(unlabeled, response=response.outputs), alone)
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-6)
