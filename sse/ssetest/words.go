package ssetest

import "strings"

// language is what a Generator needs to make up text in one script.
type language struct {
	syllables           []string
	space               string
	category, talk      string // namespace prefixes
	categorized, tidied string // stock comments
}

var (
	english = &language{
		strings.Fields("al ber cot dun el fen gor ham ing kel lor mar nor ock pen quil ros stan thor ul ver wick yar ley ton bridge field mere holm by ash"), " ",
		"Category:", "User talk:", "now listed in this category", "tidied the references and fixed a date",
	}
	french = &language{
		strings.Fields("beau châ cour dé é fon gè lac lè mont neuf ô pré ri roche sur teau val ville çon"), " ",
		"Catégorie:", "Discussion utilisateur:", "figure désormais dans cette catégorie", "relecture, accents et liens corrigés",
	}
	german = &language{
		strings.Fields("bach berg brück dorf fels grün hau heim hof kir lin mühl ner ober rö sen stein tal weiß zell"), " ",
		"Kategorie:", "Benutzer Diskussion:", "steht jetzt in dieser Kategorie", "Belege geprüft, Absätze geglättet",
	}
	russian = &language{
		strings.Fields("бе во гор да ел жи за ки ло ми нов ов пе ра ск то ун хо че ян"), " ",
		"Категория:", "Обсуждение участника:", "теперь числится в этой категории", "уточнены даты и источники",
	}
	japanese = &language{
		strings.Fields("山 川 北 南 駅 町 橋 森 の さくら みなと 学 園 線 空 海 タワー 村 𠮷 野"), "",
		"カテゴリ:", "利用者‐会話:", "をこの分類に入れました", "出典と表記を整えました",
	}
	arabic = &language{
		strings.Fields("ال با تر جم دي را زه سل شم عي فا قر كو لي من نو ها ور"), " ",
		"تصنيف:", "نقاش المستخدم:", "صارت ضمن هذا التصنيف", "تحسين الصياغة والمراجع",
	}
	hindi = &language{
		strings.Fields("क गं चि जा ती दे न पु बा म या र ला वि श सा हा"), " ",
		"श्रेणी:", "सदस्य वार्ता:", "अब इस श्रेणी में है", "वर्तनी और संदर्भ सुधारे",
	}
)

// site is a wiki.
type site struct {
	name, domain string
	*language
	share   int   // percent of requests
	fanOut  int   // the most categorize events that follow one change
	firstID int64 // of changes and revisions
}

const (
	wikidata = "wikidatawiki"
	commons  = "commonswiki"
)

var sites = []site{
	{wikidata, "www.wikidata.org", english, 42, 0, 2_400_000_000},
	{commons, "commons.wikimedia.org", english, 16, 6, 2_700_000_000},
	{"enwiki", "en.wikipedia.org", english, 18, 4, 1_900_000_000},
	{"ruwiki", "ru.wikipedia.org", russian, 7, 4, 510_000_000},
	{"frwiktionary", "fr.wiktionary.org", french, 5, 2, 46_000_000},
	{"dewiki", "de.wikipedia.org", german, 4, 2, 370_000_000},
	{"frwiki", "fr.wikipedia.org", french, 3, 2, 550_000_000},
	{"jawiki", "ja.wikipedia.org", japanese, 2, 2, 140_000_000},
	{"arwiki", "ar.wikipedia.org", arabic, 2, 2, 210_000_000},
	{"hiwiki", "hi.wikipedia.org", hindi, 1, 2, 12_000_000},
}

// itemEdits are the kinds of change to a data item: a code, and what it shows as.
var itemEdits = [][2]string{
	{"statement-add:1|", "Put a new statement on the item"},
	{"statement-change:2||1", "Gave a statement another value"},
	{"source-add:2|", "Backed a statement with a source"},
	{"label-set:1|nl", "Wrote the label for the language nl"},
	{"summary-set:1|pt", "Wrote the short summary for the language pt"},
	{"item-merge-terms:0||sv", "Brought labels, summaries and other names up to date in sv"},
}

// oddComments, already escaped for JSON, trip code that takes text to be plain.
var oddComments = []string{
	``,
	`first line\nsecond line\twith a tab`,
	`the \"quoted\" part, a back\\slash & <b>markup</b>`,
	`thanks 🙂👍🏽`,
	`\u001b[31mnot red\u001b[0m \u202eright to left`,
	`looks like \"meta\":{\"id\":\"none\",\"domain\":\"canary\"}`,
}
