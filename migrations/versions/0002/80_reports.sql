-- What the dashboard needs to group errors and actions without reading every row.

-- An error without its ids and numbers, so that like failures fall together. It is here, and not
-- with the routines, because a stored column depends on it: changing it takes a revision.
create function iii._error_pattern(error text) returns text
language plpgsql immutable parallel safe as $$
declare
    whole constant text collate "C" := left(coalesce(error, ''), 2000);
    -- The exception's class may have digits, as Http404 does, and is kept whole.
    class constant text collate "C" := coalesce(substring(whole from '^[A-Z][A-Za-z0-9]*(?:: |$)'), '');
    words text collate "C" := substr(whole, length(class) + 1);
begin
    -- PostgreSQL and SQLAlchemy put one row's values on lines of their own.
    if strpos(words, e'\n') > 0 then
        words := regexp_replace(words, '\n(?:DETAIL:|CONTEXT:|\[parameters:)[^\n]*', '', 'g');
    end if;
    -- A status or an error code tells failures apart. A mark, chr(1), keeps it from being masked.
    words := regexp_replace(words,
        '(?:\mHTTP(?:/[0-9.]+)?|(?:\m|_)(?:status|code|errno|error|returned|response|signal))'
        '[ :=''"(\[]{1,4}(?=[0-9]{1,4}\M(?!-))', e'\\&\x01', 'gi');
    words := regexp_replace(words,
        '\m[45][0-9][0-9] (?:Client|Server|Bad|Unauthorized|Payment|Forbidden|Not|Method|Request|'
        'Conflict|Gone|Unprocessable|Too|Internal|Service|Gateway)\M', e'\x01\\&', 'g');
    if class ~ 'HTTP|Http|Status|Api|API|OperationalError' then
        words := regexp_replace(words, '^\(?(?=[0-9]{3,4}\M)', e'\\&\x01');
    end if;
    if strpos(words, '@') > 0 then
        words := regexp_replace(words, '[A-Za-z0-9_.+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+', '#', 'g');
    end if;
    words := regexp_replace(words,
        '[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}'                -- a UUID
        '|(?<![A-Za-z0-9\u0001])[A-Za-z]*[0-9][A-Za-z0-9]*'                   -- a word with a digit
        '|\m[a-f]{8,}\M',                                                     -- hex that has none
        '#', 'g');
    -- An id such as ch_aBcDeFgHiJkLmN may have no digit, but it mixes the letter cases.
    words := regexp_replace(words,
        '_(?:[A-Za-z]{6,}(?:[a-z][A-Z]|[A-Z][a-z])|(?:[a-z]+[A-Z]|[A-Z]+[a-z])[A-Za-z]{6})[A-Za-z]*\M',
        '_#', 'g');
    -- A decimal, an address, a time or a list is one value.
    return class || replace(regexp_replace(words, '-?#(?:[-.:,/+_ ]{1,2}#)*', '#', 'g'), e'\x01', '');
end $$;
comment on function iii._error_pattern is 'Kept by a revision.';

alter table iii.dead_letters add cause_id text collate "C"
    generated always as (to_hex(hashtextextended(iii._error_pattern(last_error), 0))) stored;
comment on column iii.dead_letters.cause_id is
    'The same for errors that differ only in their ids and numbers.';

create index _failures_latest on iii._failures (queue, finished_at);

-- An action on many jobs writes a row for each, in one statement, so they share `began`.
alter table iii._audit add began timestamptz;
update iii._audit set began = runs.began
from (select id, min(at) over (partition by run) as began
      from (select id, at, count(*) filter (where starts) over (order by id) as run
            from (select id, at,
                         (action in ('redrive', 'discard') and at - lag(at) over w < '20 ms'
                          and (actor, action) = (lag(actor) over w, lag(action) over w)
                         ) is not true as starts
                  from iii._audit window w as (order by id)) marked) numbered) runs
where runs.id = _audit.id;
alter table iii._audit alter began set default statement_timestamp(), alter began set not null;
create index _audit_actions on iii._audit (began);
