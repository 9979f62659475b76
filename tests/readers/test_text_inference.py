"""Type inference for text gives the same result for every input format and every split of the rows."""

import logging

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskforest import DataError, DecisionTreeClassifier, DecisionTreeRegressor, FileOptions, ingest, load
from daskforest.core.schema import ColumnType
from daskforest.readers import preparation
from daskforest.readers.columns import to_numeric_array
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.runner import create_local_runner
from tests.tables import assert_same_trees, create_forest, make_mixed_table

NAN = np.nan


def read_column(values, **options):
    """Return the inferred type of a text column, and its values as numbers."""
    frame = pd.DataFrame({"x": pd.Series(values, dtype=object)})
    inputs = Inputs(frame, options=FileOptions(**options))
    with open_source(inputs, ColumnRequest(), create_local_runner(1, None)) as source:
        numbers = [batch.numeric_values[:, 0] for batch in source.read((0, source.n_rows), 7)]
        return ColumnType(source.column_types[0]), np.concatenate(numbers).tolist()


def to_seconds(*timestamps):
    return [pd.Timestamp(timestamp).timestamp() for timestamp in timestamps]


@pytest.fixture(params=["one batch", "many row ranges"])
def row_splitting(request, monkeypatch):
    if request.param == "many row ranges":
        for name, value in {"_MAX_INLINE_VALUES": 0, "_MIN_BATCH_ROWS": 3, "_MAX_BATCH_ROWS": 3}.items():
            monkeypatch.setattr(preparation, name, value)


@pytest.mark.usefixtures("row_splitting")
class TestColumns:
    @pytest.mark.parametrize(
        ("values", "expected"),
        [
            (["1.5", " ", "nan", " 2e3 ", None, "?", "-inf", "+4"], [1.5, NAN, NAN, 2000, NAN, NAN, -np.inf, 4]),
            ([1.5, " ", 3, "4.25"], [1.5, NAN, 3, 4.25]),
            (["12 kg", "3.5kg", "-1 KG", "2 kgs", "0"], [12, 3.5, -1, 2, 0]),
            (["USD 5.50", "usd 7", "1,003.25 USD"], [5.5, 7, 1003.25]),
            (["R$ 5,50", "R$ 1.234,00", "-R$ 2"], [5.5, 1234, -2]),
            (["$1,234.50", "($12)", "$(3.5)", "-$4", "$-5", "$.5"], [1234.5, -12, -3.5, -4, -5, 0.5]),
            (["5.5%", "12 %", "\u22123%"], [5.5, 12, -3]),
            (["(12)", "7", "0.5-"], [-12, 7, -0.5]),
            (["1,416 mi", "17 mi"], [1416, 17]),
            (["0,416 mi", "1,500 mi"], [0.416, 1.5]),
            (["1\u202f234,5 €", "12\xa0345 €"], [1234.5, 12345]),
            (["CHF 1'234.50", "CHF 2"], [1234.5, 2]),
            (["₹12,34,567", "₹5"], [1234567, 5]),
            (["80 m²", "95 m2"], [80, 95]),
            (["20.5 °C", "-3°C"], [20.5, -3]),
            (["1200 sq ft", "900 sq. ft."], [1200, 900]),
            (["1 year", "2 years"], [1, 2]),
            (["$5/month", "$6.50/month"], [5, 6.5]),
            (["\uff14\uff18\uff0e\uff15", "3"], [48.5, 3]),
            (["CHF 12.-", "CHF 1'200.\u2013", "CHF 3.50", "CHF 4.50-"], [12, 1200, 3.5, -4.5]),
            (["kr 1.234,-", "kr 99,-"], [1234, 99]),
            (["Rs. 95,110/-", "Rs. 20/-"], [95110, 20]),
            (["5m", "12 m"], [5, 12]),
            (["90 min", "120 min"], [90, 120]),
            (['15.6"', '14"'], [15.6, 14]),
            (["R 431.01", "R 5"], [431.01, 5]),
            (["S/ 313.84", "S/. 5"], [313.84, 5]),
            (["114,823원", "500원"], [114823, 500]),
            (["2828 บาท", "5 บาท"], [2828, 5]),
            (["$101 / night", "$90/night"], [101, 90]),
            (["13.3 l/100km", "8 L/100 km"], [13.3, 8]),
            (["9.8 m/s2", "3 m/s²"], [9.8, 3]),
            (["78 kg/m3", "5 kg/m³"], [78, 5]),
            (["\u20131.5", "2."], [-1.5, 2]),
            (["120 km/h", "1.5e2 km/h"], [120, 150]),
        ],
    )
    def test_numbers(self, values, expected):
        np.testing.assert_equal(read_column(values * 3), (ColumnType.NUMBER, expected * 3))

    @pytest.mark.parametrize(
        ("values", "expected"),
        [
            (
                ["2014-7-1", "2014-12-25", "2014/1/2", "2014.03.04"],
                ["2014-07-01", "2014-12-25", "2014-01-02", "2014-03-04"],
            ),
            (["1960-01", "1960/12", "Feb 1961", "03/1962"], ["1960-01", "1960-12", "1961-02", "1962-03"]),
            (["Dec-11", "Jan-85", "2014-7-1 9:5:3"], ["2011-12", "1985-01", "2014-07-01 09:05:03"]),
            (["2020M05", "2021M1", "2020년 5월"], ["2020-05", "2021-01", "2020-05"]),
            (["2020. 05. 23.", "2020년 5월 3일", "2020 05 04"], ["2020-05-23", "2020-05-03", "2020-05-04"]),
            (["23.05.2020.", "24 05 2020"], ["2020-05-23", "2020-05-24"]),
            (["Sat May 23 2020 10:54:05 GMT+0200 (Central European Summer Time)"], ["2020-05-23 08:54:05"]),
            (["2020Q2", "2021-Q4", "Q1 2022"], ["2020-04", "2021-10", "2022-01"]),
            (["2021-01-01 10:00:00 -0500", "2021-01-01T10:00+05:30"], ["2021-01-01 15:00", "2021-01-01 04:30"]),
            (["2021-01-01 10:00:00 UTC", "2021-01-01T10:00:00.25Z"], ["2021-01-01 10:00", "2021-01-01 10:00:00.25"]),
            (
                ["Tue, 05 Jan 2021 10:00:00 EST", "10/Oct/2000:13:55:36 -0700"],
                ["2021-01-05 15:00", "2000-10-10 20:55:36"],
            ),
            (["Tue Jan  5 10:00:00 2021", "January 2nd, 2021 at 3 pm"], ["2021-01-05 10:00", "2021-01-02 15:00"]),
            (
                ["5-Sept-21", "1 MARCH 2020", "01JAN2020", "2020年1月5日"],
                ["2021-09-05", "2020-03-01", "2020-01-01", "2020-01-05"],
            ),
            (["1/2/2024 12:05 AM", "1/13/2024 12:05\u202fPM"], ["2024-01-02 00:05", "2024-01-13 12:05"]),
            (["1/2/2024", "13/2/2024 9:30"], ["2024-02-01", "2024-02-13 09:30"]),
            (["01.02.2024", "03.04.24"], ["2024-02-01", "2024-04-03"]),
            (["1/2/2024", "1/13/2024", "2024-03-04T05:06:07"], ["2024-01-02", "2024-01-13", "2024-03-04 05:06:07"]),
            (["7/1/62", "7/13/06", "7/1/99"], ["1962-07-01", "2006-07-13", "1999-07-01"]),
            (["9999-12-31", "1000-01-01 00:00:00"], ["9999-12-31", "1000-01-01"]),
        ],
    )
    def test_dates(self, values, expected):
        assert read_column(values * 3) == (ColumnType.TIME, to_seconds(*expected) * 3)

    def test_times_of_day_and_durations(self):
        values = ["08:24 PM", "9:30", "100:00:01.5", "-1 days +23:00:00", "1 day, 2:00:00"]
        assert read_column(values) == (ColumnType.TIME, [73_440, 34_200, 360_001.5, -3600, 93_600])

    def test_whole_hours_with_a_meridiem(self):
        assert read_column(["12 AM", "9am", "3 PM"]) == (ColumnType.TIME, [0, 32_400, 54_000])

    def test_durations_with_units(self):
        values = ["2h 50m", "19h", "5m", "1d 2h", "90m30s", "1 hr 5 mins"]
        assert read_column(values) == (ColumnType.TIME, [10_200, 68_400, 300, 93_600, 5430, 3900])
        frame = pd.DataFrame({"duration": values})
        assert DecisionTreeClassifier().fit(frame, range(6)).predict(frame[1:3]).tolist() == [1, 2]

    def test_booleans(self):
        np.testing.assert_equal(read_column(["True", "FALSE", "nan"]), (ColumnType.BOOLEAN, [1, 0, NAN]))

    @pytest.mark.parametrize(
        "values",
        [
            ["007", "12", "150"],
            [f"{100 + index}-{index % 90 + 10}-{8428 - index}" for index in range(200)],
            [f"city {index}" for index in range(50)],
            [f"N{14228 + index}" for index in range(50)],
            [f"{row}{seat}" for row in range(1, 30) for seat in "ABC"],
            [
                f"{index} {name}"
                for index in range(30)
                for name in ["Oak", "Elm", "Main", "High", "Park", "Mill", "Bay", "Ash", "Fir"]
            ],
            ["1st", "2nd", "3rd"] * 5,
            ["0", "1", "2", "3+"] * 20,
            ["2", "3", "4", "5more"] * 20,
            ["1 year", "2 years", "< 1 year", "10+ years"] * 20,
            ["1 week", "1 month", "1 year"] * 20,
            ["18-24", "25-34", "35-44"],
            ["1.2.10", "1.3.0", "2.0.1"],
            ["10.0.0.1", "10.0.0.2"],
            ["0x1F", "0x20"],
            ["1,2", "1,3", "1,2,3"] * 5,
            [*map(str, range(1000, 1070)), *(f"PC {index}" for index in range(30))],
            ["true", "false", "unknown"],
            [f"{year}-{year % 100 + 1:02}" for year in range(2000, 2020)],
            ["May", "June", "Mon"],
            ["5A", "6A", "7A"] * 5,
            ["2XL", "3XL"] * 5,
            ["1.5L", "2.0T", "2.5L"] * 5,
            ["KR008", "KR012"],
            ["3.1", "3.9", "3.10"] * 5,
            ["4.1", "4.4", "5.0", "4.0.3"] * 5,
            [f"192.168.100.{index}" for index in range(90, 255)],
            [*map(str, range(536365, 536565)), *(f"C{index}" for index in range(536379, 536384))],
            [*map(str, range(85000, 85200)), *(f"85123{letter}" for letter in "ABCDE")],
            [*map(str, range(51000, 51200)), *(f"51084-{index}" for index in range(3470, 3475))],
        ],
        ids=lambda values: values[-1],
    )
    def test_categories(self, values):
        assert read_column(values)[0] == ColumnType.CATEGORY

    @pytest.mark.parametrize(
        ("values", "message"),
        [
            ([f"{index} kg" for index in range(30)] + ["3 lb"], r"numbers in 'kg', but row 30 .* has '3 lb'"),
            (["12 kg", "3 lb"] * 20, r"row 1 .* has '3 lb'.*--categorical 'x'"),
            (["$5", "€5", "$6"], "row 1 .* has '€5'"),
            (["5%", "0.05", "6%"], "row 1 .* has '0.05'"),
            (["5 mW", "5 MW", "6 mW"], "row 1 .* has '5 MW'"),
            (["5 m2", "5 m3", "6 m2"], "row 1 .* has '5 m3'"),
            ([f"{index} {'days' if index % 3 else 'weeks'}" for index in range(60)], "row 0 .* has '0 weeks'"),
            ([str(index) for index in range(30)] + ["unknown"] * 20, "row 30 .* has 'unknown'.*--na 'unknown'"),
            (["1", "2", "3"] * 30 + ["Total"], "row 90 .* has 'Total'"),
            ([f"{index} kg" for index in range(30)] + [*"vwxyz"] * 3, "row 30 .* has 'v'"),
            (["20210101T101010"], "row 0 .*--date-format"),
            (["3 janvier 2020", "12-Mai-2020"], "row 0 .*--date-format"),
            (["3 février 2020", "12 марта 2020"], "row 0 .*--date-format"),
            (["1,5", "2,5", "1.5"], "row 2 .* has '1.5'"),
            (["1.416 km", "17 km"], "'1.416 km'.*--decimal"),
            (["739.579 €", "12.500 €"], "'739.579 €'.*--decimal"),
            ([f"{index}.25°{'NS'[index % 3 == 2]}" for index in range(60)], "row 2 .* has '2.25°S'"),
            ([*map(str, range(51000, 51200)), "C51200"], "row 200 .* has 'C51200'"),
            (["01/02/2024", "03/04/2024"], "%d/%m/%Y or %m/%d/%Y; set --date-format"),
            (["13/01/2024"] * 20 + ["01/13/2024"], "row 20 .* has '01/13/2024'"),
            (["2021-02-01"] * 30 + ["2021-02-30"], "row 30 .* has '2021-02-30'"),
            (["2021-02-01 10:00Z"] * 9 + ["2021-02-01 10:00"], "with a time zone, but row 9"),
            ([f"2021-02-01 10:{minute} Mars/Olympus" for minute in range(10, 60)], "row 0 .*--date-format"),
            ([f"7/13/{year}" for year in range(25, 60)], r"row 11 .* has '7/13/36'.*--century-start"),
            ([f"{23 + day % 2}/03/{day:02}" for day in range(1, 29)], "%d/%m/%y or %y/%m/%d"),
        ],
        ids=lambda parameter: parameter[-1] if isinstance(parameter, list) else "",
    )
    def test_ambiguous_column_is_rejected_with_its_row(self, values, message):
        with pytest.raises(DataError, match=message):
            read_column(values)

    def test_options_resolve_ambiguity(self):
        assert read_column(["1.416 km", "17 km"], decimal=",")[1] == [1416, 17]
        assert read_column(["7/13/25", "7/13/55"], century_start=1920)[1] == to_seconds("1925-07-13", "1955-07-13")
        assert read_column(["02/11/62"], date_format="%d/%m/%y")[1] == to_seconds("1962-11-02")
        assert read_column(["02/11/2021 10:00"], date_format="%d/%m/%Y")[1] == to_seconds("2021-11-02 10:00")
        assert read_column(["2021|45|10.5"], date_format="%Y|%j|%S.%f")[1] == to_seconds("2021-02-14 00:00:10.5")
        np.testing.assert_equal(read_column(["1", "unknown", "-9.0"], na=["unknown", "-9"])[1], [1, NAN, NAN])


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(["{!r}", "{!r} kg", "EUR {!r}"]))
def test_floats_round_trip_exactly(numbers, template):
    numbers = [0.5, *(number for number in numbers if np.isfinite(number))]
    assert read_column([template.format(number) for number in numbers]) == (ColumnType.NUMBER, numbers)


@given(
    st.lists(st.datetimes(pd.Timestamp("1700").to_pydatetime(), pd.Timestamp("2200").to_pydatetime()), min_size=1),
    st.sampled_from(["%m/%d/%Y %I:%M:%S.%f %p", "%A, %d %B %Y %H:%M:%S.%f", "%d.%m.%Y %H:%M:%S,%f"]),
)
def test_times_equal_those_of_the_typed_column(timestamps, date_format):
    typed = pd.Series([pd.Timestamp("2020-01-13"), *timestamps], dtype="datetime64[us]")
    expected = to_numeric_array(pa.array(typed)).tolist()
    assert read_column(typed.dt.strftime(date_format).tolist()) == (ColumnType.TIME, expected)


def create_tables(row_count=400):
    """Return a typed frame, the same frame as text, and a target."""
    rng = np.random.default_rng(0)
    typed = pd.DataFrame(
        {
            "ratio": rng.normal(size=row_count),
            "distance": rng.integers(17, 5000, row_count),
            "price": rng.integers(-500_000, 500_000, row_count) / 100,
            "day": pd.Timestamp("2021") + pd.to_timedelta(rng.integers(700, size=row_count), "D"),
            "is_open": rng.random(row_count) < 0.5,
            "code": rng.choice(["007", "010", "150"], row_count),
        }
    )
    text = typed.astype(str).assign(
        distance=typed.distance.map("{:,} mi".format),
        price=typed.price.map(lambda price: f"${price:,.2f}" if price >= 0 else f"(${-price:,.2f})"),
        day=typed.day.dt.strftime("%d/%m/%Y"),
    )
    return typed, text, (typed.distance / 1000 + typed.ratio + typed.day.dt.month + (typed.price > 0)).to_numpy()


TYPED, TEXT, TARGET = create_tables()


@pytest.mark.usefixtures("row_splitting")
@pytest.mark.parametrize(
    "form", ["frame", "objects", "strings", "bytes", "list", "arrow", "polars", "dask", "csv", "parquet"]
)
def test_text_gives_the_same_model_as_the_typed_table(form, tmp_path):
    paths = [tmp_path / f"{index}.{form}" for index in range(3)]
    for path, rows in zip(paths, (slice(1), slice(1, 150), slice(150, None)), strict=True):
        if form == "csv":
            TEXT[rows].to_csv(path, index=False)
        else:
            TEXT[rows].to_parquet(path, row_group_size=70)
    data = {
        "frame": lambda: TEXT,
        "objects": lambda: TEXT.to_numpy(object),
        "strings": lambda: TEXT.to_numpy().astype(str),
        "bytes": lambda: TEXT.to_numpy().astype("S"),
        "list": lambda: TEXT.to_numpy().tolist(),
        "arrow": lambda: pa.table(TEXT),
        "polars": lambda: pl.from_arrow(pa.table(TEXT)),
        "dask": lambda: dd.from_pandas(TEXT, npartitions=5),
    }.get(form, lambda: paths)()
    expected, model = (create_forest("regression").fit(table, TARGET) for table in (TYPED, data))
    assert model.forest_.fingerprint() == expected.forest_.fingerprint()
    for predictor, table in ((model, data), (model, TYPED), (expected, data)):
        if not (predictor is expected and form == "dask"):  # a partition alone may not show the order of its dates
            np.testing.assert_array_equal(np.asarray(predictor.predict(table)), expected.predict(TYPED))


@pytest.mark.parametrize("has_shared_scratch", [True, False])
def test_a_cluster_infers_types_and_skips_rows(has_shared_scratch, client, request, tmp_path):
    store_path = tmp_path / "store"
    if not has_shared_scratch:
        request.getfixturevalue("private_temp_directory")
    is_kept = np.arange(len(TEXT)) % 7 > 0
    collection = dd.from_pandas(TEXT.assign(y=np.where(is_kept, TARGET, np.nan)), npartitions=3)
    with client.as_current():
        store = ingest(collection, target="y", store=store_path, options=FileOptions(skip_missing_target=True))
    assert_same_trees(
        create_forest("regression").fit(store), create_forest("regression").fit(TYPED[is_kept], TARGET[is_kept])
    )


def test_mixed_table_gives_the_same_model_as_its_text():
    X, targets = make_mixed_table(300)
    text = X.astype(str).mask(X.isna())  # before pandas 3, astype turns None into "None"
    assert_same_trees(*(create_forest("binary").fit(table, targets["binary"]) for table in (X, text)))


def test_categorical_dtype_stays_categorical_and_keeps_na_as_a_category():
    frame = pd.DataFrame({"size": ["1", "2", "3"] * 3, "region": ["NA", "EU", None] * 3}).astype("category")
    model = DecisionTreeClassifier().fit(frame[["region"]], [0, 1, 2] * 3)
    assert model.predict(pd.DataFrame({"region": ["NA", "EU", None]})).tolist() == [0, 1, 2]
    assert DecisionTreeClassifier().fit(frame, [0, 1, 2] * 3).forest_.metadata.schema.categories[0] == ("1", "2", "3")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_date_partitions_give_the_same_model_as_the_frame(suffix, tmp_path):
    frame = (
        TYPED[["ratio"]]
        .assign(y=TARGET, day=TYPED.day.dt.to_period("M").dt.start_time)
        .sort_values("day", kind="stable")
    )
    for day, rows in frame.groupby("day"):
        directory = tmp_path / f"data/day={day:%Y-%m-%d}"
        directory.mkdir(parents=True)
        getattr(rows.drop(columns="day"), f"to_{suffix}")(directory / f"part.{suffix}", index=False)
    model = create_forest("regression").fit(ingest(tmp_path / "data", target="y", store=tmp_path / "store"))
    assert_same_trees(model, create_forest("regression").fit(frame[["ratio", "day"]], frame.y))
    np.testing.assert_array_equal(model.predict(directory), model.predict(rows))


class TestFormatsStoredInTheModel:
    def test_field_order_and_unit_are_reused(self, tmp_path, caplog):
        caplog.set_level(logging.INFO, "daskforest")
        create_forest("regression").fit(TEXT, TARGET).save(tmp_path / "model")
        assert "Reading column 'distance' as numbers in 'mi'" in caplog.text
        model = load(tmp_path / "model")
        row = TYPED.day.dt.day.le(12).idxmax()
        expected = model.predict(TYPED[row : row + 1])
        for table in (
            TEXT,
            TEXT.assign(day=TYPED.day.astype(str), distance=TYPED.distance.astype(str)),
            TEXT.astype("category"),
        ):
            assert model.predict(table[row : row + 1]) == expected
        with pytest.raises(DataError, match=r"'distance' holds numbers in 'mi' in training, but row 0 .* has '5 km'"):
            model.predict(TEXT.assign(distance="5 km"))
        with pytest.raises(DataError, match=r"'day' holds dates in the order %d/%m/%Y in training.*'01/13/2021'"):
            model.predict(TEXT.assign(day="01/13/2021"))

    @pytest.mark.parametrize(("date_format", "cell"), [("%d/%m/%Y", "02/11/2021"), ("%d%m%Y", "12112021")])
    def test_explicit_date_format_is_reused(self, date_format, cell, run, tmp_path):
        days = pd.to_datetime(["2021-02-11", "2021-11-02"])
        pd.DataFrame({"day": days.strftime(date_format), "y": ["early", "late"]}).to_csv("t.csv", index=False)
        options = ["--target", "y", "--learner", "tree", "--date-format", date_format, "--model", "m"]
        assert run("train", "t.csv", *options)[0] == 0
        (tmp_path / "new.csv").write_text(f"day\n{cell}\n")
        assert "late" in run("predict", "m", "new.csv", "--output", "-", "--keep", "day")[1].partition(cell)[2]

    def test_percentages_are_rejected_after_training_on_fractions(self):
        percentages = pd.DataFrame({"share": ["5%", "45%"]})
        model = DecisionTreeClassifier().fit(pd.DataFrame({"share": [5, 45]}), [0, 1])
        assert model.predict(percentages).tolist() == [0, 1]
        with pytest.raises(DataError, match="'share' holds percentages"):
            model.fit(pd.DataFrame({"share": [0.05, 0.45]}), [0, 1]).predict(percentages)

    @pytest.mark.parametrize("value", ["5K", "$5M", "5 million"])
    def test_magnitude_suffix_is_rejected_after_training_on_plain_numbers(self, value):
        model = DecisionTreeClassifier().fit(pd.DataFrame({"price": [5, 5000]}), [0, 1])
        with pytest.raises(DataError, match=r"'price' holds numbers in .*, but held plain numbers"):
            model.predict(pd.DataFrame({"price": [value]}))

    @pytest.mark.parametrize("dtype", [int, float, str])
    def test_integers_match_zero_padded_categories(self, dtype):
        codes = pd.DataFrame({"zip": ["02134", "00501", "90210"]})
        model = DecisionTreeClassifier().fit(codes, [0, 1, 2])
        assert model.predict(codes.astype(int).astype(dtype)).tolist() == [0, 1, 2]

    def test_column_that_was_empty_accepts_any_text(self):
        frame = pd.DataFrame({"x": [1, 2], "comment": ""})
        model = DecisionTreeClassifier().fit(frame, [0, 1])
        assert model.predict(frame.assign(comment=["late", "3"])).tolist() == [0, 1]

    def test_century_start_is_reused(self, tmp_path):
        frame = pd.DataFrame({"day": ["7/13/25", "7/13/55"], "y": [0, 1]})
        store = ingest(frame, target="y", store=tmp_path / "store", options=FileOptions(century_start=1920))
        assert DecisionTreeClassifier().fit(store).predict(frame[:1]).tolist() == [0]

    @pytest.mark.parametrize("missing", [-999, -999.5])
    def test_na_values_apply_to_every_format(self, missing, tmp_path):
        frame = pd.DataFrame({"x": [1, 2, missing, 8, 9, None], "y": [0, 0, 1, 1, 1, 1]})
        frame.to_csv(tmp_path / "t.csv", index=False)
        options = FileOptions(na=[str(missing)])
        for data in (frame, tmp_path / "t.csv"):
            model = DecisionTreeClassifier().fit(ingest(data, target="y", store=tmp_path / "store", options=options))
            assert model.get_n_leaves() == 2
            for table in (frame, frame.astype(str), frame[["x"]].to_numpy(), tmp_path / "t.csv"):
                assert model.predict(table).tolist() == frame.y.tolist()

    @pytest.mark.parametrize(
        "convert", [lambda frame: frame, lambda frame: frame.astype(str), lambda frame: frame.astype(object)]
    )
    def test_time_zone_presence_must_match_training(self, convert):
        unzoned = pd.DataFrame({"moment": pd.date_range("2021", periods=24, freq="h")})
        zoned = unzoned.assign(moment=unzoned.moment.dt.tz_localize("America/New_York"))
        for trained, other in ((zoned, unzoned), (unzoned, zoned)):
            model = DecisionTreeClassifier().fit(convert(trained), range(24))
            assert model.predict(trained).tolist() == list(range(24))
            with pytest.raises(DataError, match=r"column 'moment' holds .* time zone, but held .* in training"):
                model.predict(convert(other))


class TestTargetsAndWeights:
    AMOUNTS = np.arange(1000, 1400)

    def test_a_target_with_a_unit_is_a_quantity(self, tmp_path):
        expected = create_forest("regression").fit(TYPED, self.AMOUNTS, self.AMOUNTS / 8)
        frame = TYPED.assign(
            y=[f"{amount} EUR" for amount in self.AMOUNTS], w=[f"{amount / 8}%" for amount in self.AMOUNTS]
        )
        store = ingest(frame, target="y", weight="w", store=tmp_path / "store")
        assert store.schema.target.infer_task() == "regression"
        model = create_forest("regression").fit(store)
        assert_same_trees(model, expected)
        assert_same_trees(create_forest("regression").fit(TYPED, frame.y, frame.w), expected)
        frame.to_csv(tmp_path / "t.csv", index=False)
        assert model.score(tmp_path / "t.csv") == pytest.approx(expected.score(TYPED, self.AMOUNTS))

    def test_target_in_meters_is_not_a_duration(self, tmp_path):
        frame = pd.DataFrame({"x": range(100), "y": [f"{index % 50 / 10:g} m" for index in range(100)]})
        assert ingest(frame, target="y", store=tmp_path / "store").schema.target.infer_task() == "regression"

    def test_mixed_units_in_a_target_are_rejected(self):
        with pytest.raises(DataError, match=r"y holds numbers in 'eur', but row 2 .* has '7 USD'"):
            DecisionTreeRegressor().fit([[1], [2], [3]], ["5 EUR", "6 EUR", "7 USD"])

    def test_a_few_repeated_labels_keep_their_unit(self, tmp_path):
        frame = pd.DataFrame({"x": range(10), "y": ["36 months", "60 months"] * 5})
        store = ingest(frame, target="y", store=tmp_path / "s")
        assert store.schema.target.classes.tolist() == ["36 months", "60 months"]
        assert ingest(frame, target="y", store=tmp_path / "s", task="regression").schema.target.centers == (60,)

    def test_labels_passed_as_y_are_not_normalized(self):
        labels = ["1", "01", "yes", "Yes"]
        assert DecisionTreeClassifier().fit([[0], [1], [2], [3]], labels).classes_.tolist() == sorted(labels)
