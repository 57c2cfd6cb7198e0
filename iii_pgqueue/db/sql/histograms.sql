-- Histograms of times, which can be added together. Each time is rounded up to a millisecond and to
-- two significant digits.
--
-- A histogram has one number for each bucket in use: `bucket << 48 | how many`. A page adds up
-- hundreds of histograms, which is far slower with JSON.

create or replace function iii._bucket_ms(entry bigint) returns float8
language sql immutable parallel safe as $$
    select ((entry >> 48) % 100 + 1) * 10::float8 ^ ((entry >> 48) / 100)
$$;

create or replace function iii._bucket_count(entry bigint) returns bigint
language sql immutable parallel safe as $$
    select entry & ((1::bigint << 48) - 1)
$$;

create or replace function iii._histogram(seconds float8[]) returns iii._buckets
language plpgsql immutable parallel safe as $$
begin
    return row(array(
        select (zeros * 100 + ceil(ms / 10 ^ zeros) - 1)::bigint << 48 | count(*)
        from (select ms, greatest(ceil(log(ms)) - 2, 0) as zeros
              from (select greatest(ceil(round(s * 1e6::float8) / 1000), 1) as ms
                    from unnest(seconds) s where s is not null) rounded offset 0) scaled
        group by (zeros * 100 + ceil(ms / 10 ^ zeros) - 1)::bigint));
end $$;

create or replace function iii._merged(histograms iii._buckets[]) returns iii._buckets
language plpgsql immutable parallel safe as $$
begin
    if cardinality(histograms) = 1 then
        return histograms[1];
    end if;
    return row(array(select (e >> 48) << 48 | sum(iii._bucket_count(e))::bigint
                     from (select unnest(entries) from unnest(histograms)) u (e) group by e >> 48));
end $$;

-- In seconds. The percentiles are as percentile_disc's, but rounded, though never past `longest`.
create or replace function iii._statistics(
    histogram iii._buckets, total float8, longest float8, out mean float8, out p50 float8, out p95 float8
)
language plpgsql immutable parallel safe as $$
begin
    select total / max(n), least(iii._bucket_ms(min(e) filter (where reached >= 0.5 * n)) / 1000, longest),
           least(iii._bucket_ms(min(e) filter (where reached >= 0.95 * n)) / 1000, longest)
    into mean, p50, p95
    from (select e, (sum(iii._bucket_count(e)) over (order by e))::float8 as reached,
                 (sum(iii._bucket_count(e)) over ())::float8 as n
          from unnest((histogram).entries) e) buckets;
end $$;

-- {milliseconds: how many}.
create or replace function iii._histogram_json(histogram iii._buckets) returns json
language sql immutable parallel safe as $$
    select json_object_agg(iii._bucket_ms(e)::bigint, iii._bucket_count(e))
    from unnest((histogram).entries) e
$$;
